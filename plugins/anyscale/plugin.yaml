name: anyscale
version: 0.2.0
description: Workspaces on Anyscale
billed: true
numbered_names: true
requests:
  http:
    - ${server:api}
    - ${config:provider.host}
    # Each cluster's dashboard has a host of its own.
    - https://*.anyscaleuserdata.com
    - https://*.${config:provider.cluster_domain}
  credentials:
    api:
      hosts: ["${server:api}", "${config:provider.host}"]
      header: Cookie
      prefix: cli_token=
      # As for Anyscale's own command, unless the cluster file says otherwise.
      config: provider.token
      env: ANYSCALE_CLI_TOKEN
      file: {path: ~/.anyscale/credentials.json, key: cli_token}
      server: {env: ANYSCALE_HOST, default: "https://console.anyscale.com"}
