"""What a model reads unless it is given a prompt: prose, code and figures, as real prompts mix."""

PROMPT = """\
The harbour library opens at nine and closes when the last ferry leaves. Its keeper, who has \
worked there for thirty-one years, files every returned book by hand, because the catalogue was \
lost in a flood and nobody has found the money for another. Visitors often ask her how she finds \
anything. She tells them that each shelf holds sixteen books, that a card by the door says which \
shelves belong to which subject, and that the shelves of one subject need not stand together.

A student once wrote her method down as a program:

def find(card, subject, number):
    shelf = card[subject][number // 16]
    return shelves[shelf][number % 16]

She read it twice and pointed out a mistake. "The last shelf of a subject is rarely full," she \
said, "and what stands in its empty places is whatever somebody left there." In 2019 the library \
lent 4,812 books; in 2020, only 957; and in 2023, 5,240, of which 38 never came back.

Question: if history has 50 books, how many shelves does it need, and how many places stay empty?
Answer: Let us work it out step by step."""
