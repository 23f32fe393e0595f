name: kubernetes
version: 0.2.0
description: KubeRay clusters on Kubernetes and OpenShift
reads: [auth_mode, idle_timeout_minutes, idle_timeout_s, labels, autostop]
requests:
  http:
    - ${server:kube}
    # The dashboard, where the cluster file exposes it.
    - http://*.${config:provider.ingress.domain}
    - https://*.${config:provider.ingress.domain}
    - http://${config:provider.ingress.host}
    - https://${config:provider.ingress.host}
    - https://*.${config:provider.route.domain}
  credentials:
    kube:
      kind: kubeconfig
      section: provider
      config: provider.token
      prefix: "Bearer "
      # OpenShift's OAuth proxy takes the same token.
      hosts: ["${server:kube}", "https://*.${config:provider.route.domain}"]
