"""The Spark backend. Only `session` and `private_api` can be imported without pyspark."""
