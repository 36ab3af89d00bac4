"""The results of a run or a sweep, as statistics over seeds and as one HTML page."""
