"""The soak test: `traffic` makes the requests, `run` sends them and kills shards, and `report` judges."""
