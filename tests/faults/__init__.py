"""Training, changes and faults all at once in real processes, and the promises checked after."""
