cluster_name: trial
provider:
  type: platform
  url: ${env:SERVICE_URL}
  token: ${secret:SERVICE_TOKEN}
  image: rayproject/ray:2.61.0
min_workers: 1
# service.py starts no Ray. Take this out for a platform that does.
raylift: {wait_for_ray: false}
