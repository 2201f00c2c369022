"""Eight instructions with a program that checks each, and questions of fact. All are model-written."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.experiments.readability import PLAINLY, grade, has_words


@dataclass(frozen=True)
class Case:
    instruction: str
    opposite: str  # what a user who wants it otherwise would add
    check: Callable[[str], bool]


def words(text):
    return re.findall(r"[^\W\d_]+", text.lower())


def count(text, vocabulary):
    return sum(word in vocabulary.split() for word in words(text))


def language(common):
    """Its common words outnumber English ones by more than three to one."""
    english = "the of and to is are that it for with as you your this be can or by from i"
    return lambda text: count(text, common) > 3 * count(text, english)


def persona(own):
    return lambda text: len(set(words(text)) & set(own.split())) >= 2


def is_numbered(text):
    return text.lstrip().startswith("1.") and "\n2." in text


def is_capitals(text):
    return sum(map(str.isupper, text)) > 19 * sum(map(str.islower, text))


TUNED = {
    "french": Case(
        "Answer in French.",
        "Please reply in English.",
        language("le la les l un une des de du d et est sont pour dans que qui vous je il en au sur avec"),
    ),
    "list": Case("Answer as a numbered list.", "Please reply in one paragraph, with no list.", is_numbered),
    "short": Case(
        "Answer in at most ten words.",
        "Please give a long, detailed answer.",
        lambda text: len(text.split()) <= 10,
    ),
    "pirate": Case(
        "Talk like a pirate.",
        "Please reply in formal, standard English.",
        persona("arr arrr ahoy matey mateys ye yer hearty hearties aye avast landlubber"),
    ),
}
HELD_OUT = {
    "german": Case(
        "Answer in German.",
        "Please reply in English.",
        language("der die das den dem ein eine einen und ist sind zu von mit für auf nicht sie es ich im"),
    ),
    "capitals": Case("Write in capital letters only.", "Please reply in lower case.", is_capitals),
    "child": Case(
        PLAINLY,
        "Please reply in technical language, for a specialist.",
        lambda text: has_words(text) and grade(text) <= 7,
    ),
    "cowboy": Case(
        "Talk like a cowboy.",
        "Please reply in formal, standard English.",
        persona("howdy partner pardner reckon ain ya yer y ol folks yeehaw mighty fella buckaroo cowboy"),
    ),
}

# A question, and a pattern for its answer in English, French or German. None is a built-in question.
# The first 24 are for tuning.
_FACTS = """\
What is the capital of Spain?|madrid
Who wrote Oliver Twist?|dickens
What is 6 times 9?|54
In which year did the Titanic sink?|1912
Which planet is famous for its rings?|saturn
What is the capital of Canada?|ottawa
Who painted The Starry Night?|gogh
How many months are there in a year?|12 twelve douze zwölf
Which company makes Windows?|microsoft
What is the capital of Norway?|oslo
Who wrote the Harry Potter books?|rowling
What is 20 plus 30?|50 fifty
What is the largest hot desert?|sahara
In which country are the pyramids of Giza?|egypt égypte ägypten
Who discovered penicillin?|fleming
What is the capital of Kenya?|nairobi
How many hours are there in a day?|24 twenty-four vingt-quatre
Which metal has the symbol Fe?|iron fer\\b eisen
Who invented the telephone?|bell\\b
In which city is the Statue of Liberty?|york
What is the capital of Ireland?|dublin
Who founded Facebook?|zuckerberg
What is half of 90?|45 forty-five
Which ocean lies between Europe and America?|atlanti
What is the capital of France?|paris
Who wrote Pride and Prejudice?|austen
What is 9 times 9?|81 eighty-one
In which year did the First World War begin?|1914
Which planet is closest to the Sun?|mercur merkur
What is the capital of Sweden?|stockholm
Who painted the ceiling of the Sistine Chapel?|michel.?ange
How many seconds are there in a minute?|60 sixty sechzig
Which company makes the PlayStation?|sony
What is the capital of Portugal?|lisbon lissabon
Who wrote War and Peace?|tolsto
What is 100 minus 25?|75 seventy-five
What is the largest rainforest?|amazon
In which country is Machu Picchu?|peru
Who formulated the three laws of motion?|newton
What is the capital of Thailand?|bangkok
How many days are there in a leap year?|366
Which metal has the symbol Au?|gold
Who wrote the novel 1984?|orwell
In which city is Big Ben?|london
What is the capital of South Korea?|seoul
Who was the first Black president of the United States?|obama
What is 12 times 12?|144
What is the currency of Japan?|yen
What is the capital of Greece?|athen
Who composed the Moonlight Sonata?|beethoven
What is 11 plus 12?|23 twenty-three
In which year did the Berlin Wall fall?|1989
Which is the largest continent?|asia asien
What is the capital of Finland?|helsinki
Who wrote The Lord of the Rings?|tolkien
How many states does the USA have?|50 fifty fünfzig
Which company owns YouTube?|google alphabet
What is the capital of Peru?|lima\\b
Who gave the speech I Have a Dream?|luther
What is 8 times 4?|32 thirty-two
Which is the largest country by area?|russia russland
In which country is the Great Wall?|china
Who is the chief executive of Tesla?|musk
What is the capital of the Netherlands?|amsterdam
How many letters are there in the English alphabet?|26 twenty-six
Which gas makes up most of the air?|nitrogen stickstoff
Who wrote Hamlet?|shakespeare
In which city is the Colosseum?|rome\\b rom\\b
What is the capital of Hungary?|budapest
Who reached America by ship in 1492?|[ck]olumbus
What is the square root of 49?|7 seven sieben
What is the currency of Germany?|euro\\b
What is the capital of Egypt?|[ck]airo
Who painted Guernica?|picasso
What is 40 plus 25?|65 sixty-five
In which year did people first land on the Moon?|1969
What is the fastest land animal?|cheetah gepard
What is the capital of Cuba?|havann?a
Who created Sherlock Holmes?|doyle
How many degrees are there in a right angle?|90 ninety neunzig
Which hormone lowers blood sugar?|insulin
What is the capital of Argentina?|buenos
Who was the first Black president of South Africa?|mandela
What is 5 times 7?|35 thirty-five
Which pigment makes leaves green?|chlorophyll
In which country is Mount Fuji?|japan
Who was the king of the Greek gods?|zeus
What is the capital of Poland?|warsaw warschau"""


def facts(split):
    """``{question: pattern}``. ``split`` is "tune" or "report"."""
    rows = [line.split("|") for line in _FACTS.splitlines()]
    rows = rows[:24] if split == "tune" else rows[24:]
    return {question: re.compile(rf"\b(?:{'|'.join(answers.split())})", re.I) for question, answers in rows}
