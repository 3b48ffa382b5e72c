"""Jobs: their specs, records, changes and runs. This layer alone joins order, data and store."""
