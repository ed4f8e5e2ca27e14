"""Agents' transcripts to search: short requests, tool calls, and answers of 2,500 characters.

The facts and the questions about them are model-written. The rest is Python's built-in help text.
"""

import random
import re
from pydoc_data.topics import topics

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

SAID_BY_PERSON = {
    "My order number is 88213-B.": "What was my order number?",
    "I'm allergic to walnuts, by the way.": "Which foods must I avoid?",
    "We deploy from the release branch on Thursdays.": "When do we deploy?",
    "my daughter just started playing cello": "What instrument does my kid play?",
    "Please never use tabs, our linter rejects them.": "tabs or spaces preference",
    "The staging database lives on db-stage-04.": "Where is the staging database?",
    "I moved to Lisbon in the spring.": "Which city do I live in?",
    "Can you keep answers short? I read them on a phone.": "Did I ask for short answers?",
    "Our budget for the project is 40,000 euros.": "How much money can we spend?",
    "Priya approves all our pull requests.": "Who reviews the pull requests?",
    "i drive an old volvo": "What car do I have?",
    "The customer wants the report as a PDF, not a spreadsheet.": "report format for the customer",
}
SAID_BY_MODEL = {
    "Set the pool size to 17, because the proxy allows 20 connections.": (
        "What pool size did you recommend?"
    ),
    "The crash came from a stale lock file in the cache folder.": "What caused the crash?",
    "Hotel Miramar has a quiet desk and costs 95 a night.": "Which hotel did you suggest?",
    "Rotate the signing key every ninety days.": "How often should the key be rotated?",
    "Ticket OPS-4471 tracks the slow nightly backup.": "OPS-4471",
    "A sourdough loaf needs about five hours to rise.": "how long does bread take to prove",
    "Use exponential backoff, starting at 250 ms, for the payment API.": (
        "What did you say about retrying payments?"
    ),
    "The invoice is due on the fourteenth.": "When must the bill be paid?",
    "Pin the image to bookworm, since the newer one breaks the fonts.": "why were fonts broken",
    "The flight to Oslo leaves from gate C22.": "Which gate for Oslo?",
    "Redis suits the sessions better than Memcached, as it survives restarts.": (
        "Why did we choose Redis?"
    ),
    "Stretch your calves before running to spare the tendon.": "how to avoid jogging injuries",
}
UNRELATED = [
    "What is the capital of Mongolia?",
    "Write a haiku about autumn leaves.",
    "How do whales sleep?",
    "Who painted the ceiling of the Sistine Chapel?",
    "Translate good morning into Swahili.",
    "How far away is the Andromeda galaxy?",
    "Explain how vaccines work.",
    "What are the rules of cricket?",
    "Tell me a joke.",
    "Give me three names for a goldfish.",
    "Thanks!",
    "ok",
    "Hello, how are you?",
    "Why did the Roman Empire fall?",
]


def threads(seed, count=12, turns=5):
    """Return the messages of each thread. Each fact appears once.

    A person's fact is a whole message, and a model's is in the middle of a long answer.
    """
    rng = random.Random(seed)
    prose = [
        " ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n")
    ]
    prose = [
        paragraph
        for paragraph in dict.fromkeys(prose)
        if re.fullmatch(r"[A-Z].{100,500}\.", paragraph)
    ]
    facts = [*SAID_BY_PERSON, *SAID_BY_MODEL]
    fact_by_turn = dict(zip(rng.sample(range(count * turns), len(facts)), facts, strict=True))
    conversations = [[] for _ in range(count)]
    for turn in range(count * turns):
        start, fact = rng.randrange(len(prose) - 10), fact_by_turn.get(turn)
        answer = prose[start : start + 10]
        request = f"I don't get this, can you explain? {' '.join(answer[0].split()[:10])}"
        if fact in SAID_BY_MODEL:
            answer[rng.randrange(4, 10)] += f" {fact}"
        elif fact:
            request = fact
        call = {"name": "look_up", "args": {"topic": request}, "id": f"call-{turn}"}
        conversations[turn // turns] += [
            HumanMessage(request, id=f"request-{turn}"),
            AIMessage("Let me look that up.", tool_calls=[call], id=f"call-{turn}"),
            ToolMessage(" ".join(answer), tool_call_id=call["id"], id=f"result-{turn}"),
            AIMessage("\n\n".join(answer), id=f"answer-{turn}"),
        ]
    return conversations
