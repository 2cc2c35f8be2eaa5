"""Item-item and user-user models."""
