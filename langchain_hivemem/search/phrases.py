"""The words and phrases that recall recognizes, such as "my", "thanks" and "last time".

They only adjust the ranking and the size of what is recalled. Text in a language that is not listed
here is still found by its keywords and its meaning.
"""

import re

from langchain_hivemem.search import keywords

# A letter or digit of a script that puts spaces between its words.
_LETTER = rf"[^\W{keywords.UNSPACED}]"


def whole_words(pattern: str, unspaced: str = "") -> re.Pattern[str]:
    """Compile a pattern that ignores case and does not match inside a word.

    `unspaced` has alternatives in Chinese, Japanese or Korean, which match anywhere.
    """
    alternatives = [rf"(?<!{_LETTER})(?:{pattern})(?!{_LETTER})", unspaced]
    return re.compile("|".join(filter(None, alternatives)), re.IGNORECASE)


FIRST_PERSON = whole_words(
    # A lower-case "i" needs a word beside it, because it is also the name of a loop variable.
    r"i(?=['’]| (?!in\b)[a-z])|(?-i:I)(?=\?)|(?:am|do|did|was) i|^im|ive"
    r"|me|my|mine|myself|we|ours?|(?-i:us)"
    r"|ich|mich|mir|mein(?:e[mnrs]?)?|wir|uns|unser(?:e[mnrs]?)?"
    r"|je|j(?=['’])['’]\w+|moi|(?-i:mon|ma)|mes|nous|notre"
    r"|yo|mis?|soy|estoy|tengo|nuestr[oa]s?|(?-i:eu)|meus?|minhas?|sou|tenho|noss[oa]s?"
    r"|mi[oa]|miei|nostr[oaie]|ik|mijn|wij|onze"
    r"|я|меня|мне|мо[йяеиё]|мы|нас|наш[аеи]?",
    "我|私|僕|俺|나는|내가|저는|제가|우리",
)
IMPERSONAL_REQUEST = whole_words(
    r"(?:tell|give|show|remind|let|write) (?:me|us)"
    r"|(?:sag|gib|zeig|erklär|erzähl|schreib)e? mir",
    "告诉我|给我",
)
"""A first-person word that does not make a request personal, as in "tell me a joke"."""
GENERAL_HELP = whole_words(
    r"how (?:do|can|would|should) (?:i|we)|help (?:me|us)|wie kann ich|hilf mir", "帮我|我该?怎么"
)
"""A first-person phrase that anybody might use, as in "how do I boil an egg?"."""
ASKS_FOR_ADVICE = whole_words(
    r"recommend(?:ations?)?|suggest(?:ions?)?|empf(?:iehl|ehl)\w*|vorschl[aä]g\w*"
    r"|recommand\w+|recomiend\w+|recomend\w+",
    "推荐|建议|おすすめ|추천",
)
"""Good advice depends on what the user has said about themselves."""
ASKS_FOR_PROFILE = whole_words(
    r"(?:(?:know|remember|recall|learn(?:ed|t)|told you|tell me|have)(?: \w+){0,2} about"
    r" (?:me|myself)|über mich|sais[- ]tu (?:de|sur) moi|sobre m[íi]m?"
    r"|sabes de mí|sai di me|over mij|обо мне)"
    # In "about me and penicillin", the question has a subject of its own.
    r"(?=(?: so far| now| already| by now|,? please)?\s*(?:[.?!]|$))",
    "关于我(?![的们])|了解我(?![的们])|对我(?:有什么|有多少)?了解|私について",
)

_FRAMING_VERBS = (
    r"says?|said|tell|told|mention(?:ed)?|talk(?:ed|ing)?|discuss(?:ed|ing)?|remember|remind"
    r"|gesagt|gesprochen|besprochen|geredet|erzählt|erwähnt|parlé|hablamos|falamos"
)
_UNSPACED_SPEECH_VERBS = "聊[了过天]?|说[了过]|谈[了过]|讨论[了过]?|話し"
_SPEECH_VERBS = (
    rf"{_FRAMING_VERBS}|(?:ask|recommend|suggest)(?:s|ed|ing)?|chat(?:s|ted|ting)?|"
    r"advised?|wr[io]te|happened|spoke"
)
FRAMING_VERB = whole_words(_FRAMING_VERBS)
"""These frame a question, as in "what did I tell you about ...", so they are not keywords."""
SPEECH_VERB = whole_words(_SPEECH_VERBS, _UNSPACED_SPEECH_VERBS)
ABOUT_MODEL = whole_words(
    r"did you|you(?:['’]ve| had| have)? (?:said|told|wrote|gave|mentioned|recommended|suggested"
    r"|advised|proposed)|your (?:\w+ )?(?:answer|advice|recommendation|suggestion)s?|hast du",
    "你(?:之前|上次)?(?:说过|推荐的|推荐了|建议的)",
)
"""The question is about what the model said. "Can you suggest" is not."""
ASKS_WHEN = whole_words(
    r"when|how long|(?:what|which) (?:year|month|day|date)|wann|quand|cuándo", "什么时候|多久"
)
LAST_CONVERSATION = whole_words(
    # "The last time I flew" is about an event, and not about a conversation.
    r"(?<!the )last time|(?:the )?last time we (?:spoke|talked|chatted)"
    r"|(?:last|previous|latest|most recent) (?:conversation|chat|session)|(?:leave|left) off"
    r"|(?:beim |das )?letzte[ns]? mal|la dernière fois|la última vez",
    "上一?次|前回",
)
QUESTION_START = whole_words(r"^\s*(?:who|what|where|when|which|how|why|am|do|did|have|was)")
"""A question that is typed without its question mark."""
REFERS_BACK = whole_words(
    r"its?|that|this|these|those|they|them|their|he|she|him|his|her|there|ones?|other|same"
    r"|again|else|also|too|instead|more|(?:what|how) about|^and|^but"
    r"|es|sie|er|ihn|dies\w*|da(?:von|für|zu|mit|bei)|nochmal|^und",
    "它|他|她|这|那|呢|それ|その",
)
"""The question may need the messages before it."""

_COURTESY = whole_words(
    rf"{_SPEECH_VERBS}|hi|hello|hey|thanks?|thx|ok(?:ay)?|yes|yeah|yep|nope|sure|please|great|bye"
    r"|goodbye|done|noted|got it|understood|welcome|alright|all right|perfect|awesome|cool|nice"
    r"|fine|sounds good|good (?:morning|night|to know)|no (?:problem|worries)|of course|a lot"
    r"|(?:happy|glad) to help|help(?:ed|s|ful)|"
    r"makes sense|i see|one moment|let me (?:check|see|look(?: \w+ up)?)"
    r"|hallo|danke|vielen dank|bitte|gerne?|ja|nein|alles klar|verstanden|erledigt|tschüss"
    r"|worüber|haben wir|merci|bonjour|d['’]accord|gracias|hola|obrigad[oa]|grazie|спасибо",
    f"{_UNSPACED_SPEECH_VERBS}|我们|什么|你好|谢谢你?|好的|不客气|明白了?|知道了|收到|再见|ありがとう",
)


def count_topic_words(text: str) -> int:
    """Count a text's distinct keywords, without courtesies and verbs such as "tell"."""
    return len(keywords.query_words(_COURTESY.sub(" ", text), allow_weak=False))


def has_topic(text: str) -> bool:
    return count_topic_words(text) > 0
