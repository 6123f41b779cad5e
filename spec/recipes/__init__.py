"""What each case holds. make_cases.py runs these."""
