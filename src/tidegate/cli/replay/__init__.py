"""Running access logs through a policy, on the logs' own clock."""
