"""Starting, tuning and ending the job, and collectives over one process set."""
