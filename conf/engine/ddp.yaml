# The defaults of engine=ddp, written anew by `make docs`. Put your own in a --config-dir.
name: ddp

# Ranks on this node. Unset: one for each GPU, or 2 on a CPU.
processes_per_node: null

# How many machines take part.
nodes: 1

# This machine's number among them, from 0.
node_rank: null

# Where the nodes meet: node 0's HOST:PORT.
rendezvous: null
