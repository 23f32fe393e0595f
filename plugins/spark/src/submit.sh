# Usage: ARGUMENT...
# Runs the bridge as a Spark application. If that ends, it says why without Java's stack traces.
umask 077
mkdir tmp
# A driver that is killed leaves these, and here they go with the tree.
export SPARK_SUBMIT_OPTS="-Djava.io.tmpdir=$PWD/tmp -XX:-UsePerfData $SPARK_SUBMIT_OPTS"
spark-submit "$@" "$PWD/bridge.py" >spark.log 2>&1
status=$?
cat last-words 2>/dev/null || grep -v -e '^[[:space:]]*at ' -e '^[[:space:]]*\.\.\. ' -e ' INFO ' spark.log | tail -n 8
exit $status
