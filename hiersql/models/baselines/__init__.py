"""Non-personalised and history-only baselines."""
