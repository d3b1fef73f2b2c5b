"""What an optimizer can do beside its rule: clip, constrain, average and report."""
