# A head on this machine, and one or two workers as tasks on a Spark cluster.
cluster_name: etl
provider:
  type: spark
  master: spark://192.0.2.10:7077
  conf:
    # The application holds this many cores until `down`. Without a limit it takes all, and other applications wait.
    spark.cores.max: 4
available_node_types:
  head: {}
  worker:
    resources: {CPU: 2}
    min_workers: 1
    max_workers: 2
head_node_type: head
