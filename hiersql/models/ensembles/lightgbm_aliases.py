"""The parameter names and aliases of LightGBM 4.7, which has no public API that lists them."""

# Each table maps a canonical name to its aliases, separated by spaces.

_SET_BY_ENSEMBLES = {
    "categorical_feature": "cat_column cat_feature categorical_column categorical_features",
    "deterministic": "",
    "early_stopping_round": "early_stopping early_stopping_rounds n_iter_no_change",
    "eval_at": "map_at map_eval_at ndcg_at ndcg_eval_at",
    "force_col_wise": "",
    "force_row_wise": "",
    "metric": "metric_types metrics",
    "num_class": "num_classes",
    "num_threads": "n_jobs nthread nthreads num_thread",
    "objective": "app application loss objective_type",
    "seed": "random_seed random_state",
    "verbosity": "verbose",
}
# These would make LightGBM access files or the network.
_FILE_AND_NETWORK = {
    "config": "config_file",
    "forcedbins_filename": "",
    "forcedsplits_filename": "forced_splits forced_splits_file forced_splits_filename fs",
    "local_listen_port": "local_port port",
    "machine_list_filename": "machine_list machine_list_file mlist",
    "machines": "nodes workers",
    "num_machines": "num_machine",
    "parser_config_file": "",
    "save_binary": "is_save_binary is_save_binary_file",
    "task": "task_type",
    "tree_learner": "tree tree_learner_type tree_type",
}
_CONFIGURABLE = {
    "bagging_fraction": "bagging sub_row subsample",
    "bagging_freq": "subsample_freq",
    "bagging_seed": "bagging_fraction_seed",
    "bin_construct_sample_cnt": "subsample_for_bin",
    "boosting": "boost boosting_type",
    "convert_model": "convert_model_file",
    "data": "data_filename train train_data train_data_file",
    "data_random_seed": "data_seed",
    "device_type": "device",
    "drop_rate": "rate_drop",
    "enable_bundle": "bundle is_enable_bundle",
    "extra_trees": "extra_tree",
    "feature_contri": "fc feature_contrib feature_penalty fp",
    "feature_fraction": "colsample_bytree sub_feature",
    "feature_fraction_bynode": "colsample_bynode sub_feature_bynode",
    "group_column": "group group_id query query_column query_id",
    "header": "has_header",
    "histogram_pool_size": "hist_pool_size",
    "ignore_column": "blacklist ignore_feature",
    "input_model": "model_in model_input",
    "is_enable_sparse": "enable_sparse is_sparse sparse",
    "is_provide_training_metric": "is_training_metric train_metric training_metric",
    "is_unbalance": "unbalance unbalanced_sets",
    "label_column": "label",
    "lambda_l1": "l1_regularization reg_alpha",
    "lambda_l2": "l2_regularization lambda reg_lambda",
    "learning_rate": "eta shrinkage_rate",
    "linear_tree": "linear_trees",
    "max_bin": "max_bins",
    "max_delta_step": "max_leaf_output max_tree_output",
    "metric_freq": "output_freq",
    "min_data_in_leaf": "min_child_samples min_data min_data_per_leaf min_samples_leaf",
    "min_gain_to_split": "min_split_gain",
    "min_sum_hessian_in_leaf": "min_child_weight min_hessian min_sum_hessian min_sum_hessian_per_leaf",
    "monotone_constraints": "mc monotone_constraint monotonic_cst",
    "monotone_constraints_method": "mc_method monotone_constraining_method",
    "monotone_penalty": "mc_penalty monotone_splits_penalty ms_penalty",
    "neg_bagging_fraction": "neg_bagging neg_sub_row neg_subsample",
    "num_iterations": (
        "max_iter n_estimators n_iter nrounds num_boost_round num_iteration num_round num_rounds num_tree num_trees"
    ),
    "num_leaves": "max_leaf max_leaf_nodes max_leaves num_leaf",
    "output_model": "model_out model_output",
    "output_result": "name_pred pred_name predict_name predict_result prediction_name prediction_result",
    "pos_bagging_fraction": "pos_bagging pos_sub_row pos_subsample",
    "pre_partition": "is_pre_partition",
    "predict_contrib": "contrib is_predict_contrib",
    "predict_leaf_index": "is_predict_leaf_index leaf_index",
    "predict_raw_score": "is_predict_raw_score predict_rawscore raw_score",
    "snapshot_freq": "save_period",
    "top_k": "topk",
    "two_round": "two_round_loading use_two_round_loading",
    "valid": "test test_data test_data_file valid_data valid_data_file valid_filenames",
    "weight_column": "weight",
}
_CONFIGURABLE_WITHOUT_ALIASES = """
    alpha auc_mu_weights bagging_by_query boost_from_average cat_l2 cat_smooth cegb_penalty_feature_coupled
    cegb_penalty_feature_lazy cegb_penalty_split cegb_tradeoff convert_model_language data_sample_strategy
    drop_seed early_stopping_min_delta extra_seed fair_c feature_fraction_seed feature_pre_filter
    first_metric_only gpu_device_id gpu_device_id_list gpu_platform_id gpu_use_dp interaction_constraints
    label_gain lambdarank_norm lambdarank_position_bias_regularization lambdarank_truncation_level
    linear_lambda max_bin_by_feature max_cat_threshold max_cat_to_onehot max_depth max_drop min_data_in_bin
    min_data_per_group multi_error_top_k num_gpu num_grad_quant_bins num_iteration_predict objective_seed
    other_rate path_smooth poisson_max_delta_step precise_float_parser pred_early_stop pred_early_stop_freq
    pred_early_stop_margin predict_disable_shape_check quant_train_renew_leaf refit_decay_rate reg_sqrt
    saved_feature_importance_type scale_pos_weight sigmoid skip_drop start_iteration_predict
    stochastic_rounding time_out top_rate tweedie_variance_power uniform_drop use_missing use_quantized_grad
    xgboost_dart_mode zero_as_missing
"""

RESERVED_NAMES = frozenset(_SET_BY_ENSEMBLES | _FILE_AND_NETWORK)
# Maps every name and alias to its canonical name.
CANONICAL_NAMES = {name: name for name in _CONFIGURABLE_WITHOUT_ALIASES.split()} | {
    alias: name
    for name, aliases in (_SET_BY_ENSEMBLES | _FILE_AND_NETWORK | _CONFIGURABLE).items()
    for alias in (name, *aliases.split())
}
