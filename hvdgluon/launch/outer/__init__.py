"""Making one Horovod job of the processes that srun, mpirun or torchrun has started.

No process of ours stands above them, so one rank leads. Each rank works out the leader's
`endpoint`, and greets it in `gathering`. The leader opens Horovod's rendezvous, and gives each
rank the variables that our launcher would have set.
"""
