"""What a run stores: its folder, what made it, what a change outdates, and the migrations."""
