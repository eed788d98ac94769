def low(completions):
    words = [text.split() for text in completions]
    return [sum(len(word) == 2 for word in each) / max(len(each), 1) for each in words]
