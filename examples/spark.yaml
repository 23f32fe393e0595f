# A head on this computer, and one to four workers as tasks on a Spark cluster.
cluster_name: etl
provider:
  type: spark
  master: spark://192.0.2.10:7077
  conf:
    # Without this, a standalone master gives the application every core that it has.
    spark.cores.max: 16
available_node_types:
  head: {}
  worker:
    resources: {CPU: 4}
    min_workers: 1
    max_workers: 4
head_node_type: head
