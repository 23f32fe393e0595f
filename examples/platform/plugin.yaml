name: platform
version: 0.1.0
description: Clusters that a service starts and scales itself
requests:
  # With one address for everyone, write it here in place of the reference.
  http: ["${config:provider.url}"]
  credentials:
    api:
      hosts: ["${config:provider.url}"]
      prefix: "Bearer "
      config: provider.token
