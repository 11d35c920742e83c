"""What a rank does by itself: its launcher's variables, its threads, its log and its exit."""
