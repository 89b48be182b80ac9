"""`trifocal batch`: a job that answers many entries into a JSONL file, and resumes from that file."""
