base_model: org/model
learning_rate: 0.0001
