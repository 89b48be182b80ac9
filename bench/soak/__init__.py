"""The soak test, in two parts.

In the first, `costly_run` has a `costly_client` send each of the `costly_cases`, and times a `bystander`. In the
second, `run` sends the ordinary `traffic` and costly cases together while it kills shards, and `report` judges.
"""
