name: kept-imports
version: 1.0.0
reach: none
requests:
  http: ["${config:provider.url}"]
  credentials:
    api: {hosts: ["${config:provider.url}"], env: API_TOKEN}
  env: [GREETING]
  ssh: [provider.host]
  process: [sh]
