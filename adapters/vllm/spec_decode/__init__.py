"""Speculative decoding: a drafter guesses the next tokens, and one step verifies them all.

Each position is sampled from the target exactly as it would be with no drafts, and a draft is
accepted if it is that sample. For a draft that is one token and no distribution, this is rejection
sampling. So the drafts change how many tokens a step gives, and never which.
"""
