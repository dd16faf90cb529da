# The defaults of engine=zero3, written anew by `make docs`. Put your own in a --config-dir.
name: zero3

# The number of ranks on each node. Unset: one for each GPU, or 2 on a CPU.
processes_per_node: null

# The number of machines that train together.
nodes: 1

# This machine's index among the nodes, from 0.
node_rank: null

# The address at which the nodes connect: node 0's HOST:PORT.
rendezvous: null

# What to keep in main memory instead of on the GPUs. optimizer is the optimizer's state, and parameters is the weights
# as well. Takes none, optimizer or parameters.
offload: none
