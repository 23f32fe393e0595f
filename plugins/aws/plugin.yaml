name: aws
version: 0.2.0
description: Instances on Amazon EC2
reach: ssh
billed: true
# EC2 lists an instance some time after it has launched it.
list_lag_ms: 5000
placement_keys: [SubnetId, SubnetIds]
requests:
  http: &services
    - aws://ec2
    - aws://iam
    - aws://sts
    - aws://ssm
    - aws://monitoring
    - aws://servicequotas
    - aws://pricing
  credentials:
    aws: {kind: aws, hosts: *services, config: provider.aws_credentials}
  files:
    - path: ${config:provider.cloudwatch.agent.config}
    - path: ${config:provider.cloudwatch.dashboard.config}
    - path: ${config:provider.cloudwatch.alarm.config}
# Files written for Ray count on these limits, node types and ports.
defaults:
  max_workers: 2
  auth: {ssh_user: ubuntu}
  head_node_type: ray.head.default
  available_node_types:
    ray.head.default:
      node_config:
        InstanceType: m5.large
        BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 256}}]
    ray.worker.default:
      node_config: {InstanceType: m5.large, InstanceMarketOptions: {MarketType: spot}}
  setup_commands:
    - command -v ray || pip install 'ray[default]==2.61.0'
  head_start_ray_commands:
    - ray stop
    - ulimit -n 65536; ray start --head --port=6379 --object-manager-port=8076 --no-monitor $RAYLIFT_DASHBOARD_OPTION
  worker_start_ray_commands:
    - ray stop
    - ulimit -n 65536; ray start --address="$RAY_HEAD_IP:6379" --object-manager-port=8076
