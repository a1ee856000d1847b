"""A job on other hosts.

ssh, mpirun or srun starts one `agent` on each host, with nothing of the job on its command line.
The launcher's `link` then sends it the command, the environment and its slots over a `connection`.
The agent starts the processes as a local launcher would, and reports their output and exits.

With `--nodes`, the user starts each agent as a `node`, and it calls the `coordinator` on node 0.
"""
