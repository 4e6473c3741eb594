"""How exact and how fast are the operators, the posteriors and influence?"""
