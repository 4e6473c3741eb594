"""How accurate are PDE solutions, force fields and wavefunctions after a given time?"""
