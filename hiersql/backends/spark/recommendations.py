"""Computing a recommender's lists on the cluster."""

import json
import os
from dataclasses import replace
from typing import Any
from uuid import uuid4

import polars as pl
from pyspark.sql import Observation
from pyspark.sql import functions as F

from hiersql import models
from hiersql.backends.spark.cluster import release_resource, to_spark_frame
from hiersql.backends.spark.driver import DriverSource
from hiersql.backends.spark.ingest import to_absolute_url
from hiersql.backends.spark.partitions import PartitionedInteractions, PartitionSource
from hiersql.backends.spark.private_api import HadoopFileSystem
from hiersql.recommender import UNKNOWN_USER_KEY
from hiersql.serving.recommendations import (
    ListRequest,
    Recommendations,
    clear_stored_recommendations,
    compute_recommendations,
    resolve_users,
    warn_about_outdated_users,
)
from hiersql.serving.repository import get_recommender_row
from hiersql.serving.scorer_storage import add_rows
from hiersql.utils.errors import HiersqlError, InvalidArgumentError
from hiersql.utils.interface import format_option
from hiersql.utils.memory import check_available_memory

_OUTPUT_SCHEMA = "user_id string, rank int, kind string, id string, label string, score float, source string"
# Marks a directory that a later job may replace.
_MARKER_FILE = "_HIERSQL_LISTS"
# Covers a row in both frames, by id and by key.
_BYTES_PER_RECOMMENDATION = 200


def collect_recommendations(source: DriverSource, request: ListRequest) -> Recommendations:
    """Compute the requested lists on the cluster, and return them to the driver."""
    with source.read() as db:
        recommender_row = get_recommender_row(db, request.recommender)
        warn_about_outdated_users(db, recommender_row)
        users = resolve_users(source, db, request.user_ids)
    check_available_memory(
        _BYTES_PER_RECOMMENDATION * users.height * request.top_n,
        f"Lists for {users.height:,} users on the driver",
        f"Pass {format_option('output_dir')} to write them as Parquet.",
    )
    requested_users = None if request.user_ids is None else users
    results = _map_recommendations(source.interactions, recommender_row, request, requested_users)
    by_id, by_key = map(pl.concat, zip(*source.interactions.cluster.collect(results), strict=True))
    by_id = users[["user_id"]].join(by_id, on="user_id", maintain_order="left_right")
    return Recommendations(by_id, by_key, recommender_row)


def write_recommendations(
    source: DriverSource, request: ListRequest, output_directory: str | os.PathLike[str]
) -> pl.DataFrame:
    """Replace `output_directory` with all users' lists as Parquet, and return their row of `outside_data`."""
    with source.read() as db:
        recommender_row = get_recommender_row(db, request.recommender)
        warn_about_outdated_users(db, recommender_row)
    cluster = source.interactions.cluster
    output_url = to_absolute_url(output_directory).rstrip("/")
    file_system = HadoopFileSystem(cluster.context, output_url)
    _check_replaceable(file_system, output_url)
    frames = _map_recommendations(source.interactions, recommender_row, request, None).keys()

    # The previous lists stay in place until the new ones are complete.
    temporary_url = f"{output_url}.hiersql-new-{uuid4().hex[:8]}"
    backup_url = f"{output_url}.hiersql-old-{uuid4().hex[:8]}"
    cluster.cleanup.callback(release_resource, lambda: file_system.delete_recursively(temporary_url))
    observation = Observation()
    lists = to_spark_frame(cluster, frames, _OUTPUT_SCHEMA).observe(
        observation, F.count("*").alias("row_count")
    )
    lists.write.parquet(temporary_url)
    file_system.create_empty_file(f"{temporary_url}/{_MARKER_FILE}")
    row_count = observation.get["row_count"]

    with source.write() as db:
        clear_stored_recommendations(db, recommender_row)
        location = pl.DataFrame({"location": output_url, "rows": row_count})
        add_rows(db, recommender_row["recommender_key"], "outside_lists", location)
        summary = db.fetch_frame("external/get_written_lists", recommender=request.recommender)
        if file_system.exists(output_url) and not file_system.rename(output_url, backup_url):
            raise HiersqlError(f"Could not replace {output_url}. Check its permissions.")
        if not file_system.rename(temporary_url, output_url):
            file_system.rename(backup_url, output_url)
            raise HiersqlError(f"Could not create {output_url}. Check its permissions.")
    file_system.delete_recursively(backup_url)
    return summary


def _check_replaceable(file_system: HadoopFileSystem, url: str) -> None:
    has_files = file_system.exists(url) and file_system.count_entries(url) > 0
    if has_files and not file_system.exists(f"{url}/{_MARKER_FILE}"):
        raise InvalidArgumentError(
            f"{url} holds other files, which the lists would replace. "
            f"Set {format_option('output_dir')} to a new directory."
        )


def _map_recommendations(
    interactions: PartitionedInteractions,
    recommender_row: dict[str, Any],
    request: ListRequest,
    users: pl.DataFrame | None,
) -> Any:
    """Return an RDD of each partition's lists, by id and by key. `users` is None for all current users."""
    # Only the model and its members are sent: executors may lack the modules of other registered models.
    names = _collect_model_names(json.loads(recommender_row["params"]) | {"model": recommender_row["model"]})
    custom_models = [model_class for model_class in models.get_custom_models() if model_class.name in names]
    get_arguments = interactions.cluster.broadcast((replace(request, user_ids=None), users, custom_models))

    def compute_partition(partition: PartitionSource) -> tuple[pl.DataFrame, pl.DataFrame]:
        request, users, custom_models = get_arguments()
        for model_class in custom_models:
            models.register(model_class)
        if users is not None:
            user_keys = partition.rows.users["user_key"].to_list()
            if partition.has_unknown_users:
                user_keys.append(UNKNOWN_USER_KEY)
            user_ids = users.filter(pl.col("user_key").is_in(user_keys))["user_id"].to_list()
            request = replace(request, user_ids=user_ids)
        return compute_recommendations(partition, request)[:2]

    return interactions.map_partitions(compute_partition)


def _collect_model_names(config: dict[str, Any]) -> set[str]:
    """Return the names of the model in `config` and, recursively, of its members."""
    names = {config["model"]}
    for member in config.get("members") or []:
        if isinstance(member, dict):
            names |= _collect_model_names(member)
    return names
