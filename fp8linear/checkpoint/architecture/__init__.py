"""What a model's config and the names of its tensors say about its layers."""
