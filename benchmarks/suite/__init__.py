"""Do the defaults beat swept AdamW and Muon at equal steps, on jobs of many kinds?"""
