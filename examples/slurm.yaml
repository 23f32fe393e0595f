cluster_name: lab
provider:
  type: slurm
  # Leave this out to run raylift on the login node itself.
  login_host: login.hpc.example
auth:
  ssh_user: me
max_workers: 4
available_node_types:
  # Each `node_config` has the long options of `sbatch`.
  head:
    resources: {CPU: 0}
    node_config: {partition: cpu, cpus-per-task: 2, mem: 8G, time: "8:00:00"}
  gpu:
    node_config: {partition: gpu, cpus-per-task: 8, mem: 64G, gpus: 1, time: "4:00:00"}
head_node_type: head
raylift:
  # Every node gets the same Python, Ray and packages. To use the site's own, replace this with `setup_commands`.
  environment:
    requirements: []
  autostop: {action: delete, idle_minutes: 30}
