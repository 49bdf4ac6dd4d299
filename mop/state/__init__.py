"""What MOP keeps in `state_dir`. No other package knows SQLite."""
