# The defaults of engine=ddp, written anew by `make docs`. Put your own in a --config-dir.
name: ddp

# The number of ranks on each node. Unset: one for each GPU, or 2 on a CPU.
processes_per_node: null

# The number of machines that train together.
nodes: 1

# This machine's index among the nodes, from 0.
node_rank: null

# The address at which the nodes connect: node 0's HOST:PORT.
rendezvous: null
