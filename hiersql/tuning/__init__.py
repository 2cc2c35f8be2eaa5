"""Model selection and hyperparameter search on validation data, within a time budget."""
