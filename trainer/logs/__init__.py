"""What a run reports: trackers, samples, alerts and the summary."""
