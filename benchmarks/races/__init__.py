"""How soon do the defaults reach the results of tuned baselines?"""
