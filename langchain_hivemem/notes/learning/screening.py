"""Recognizing turns that hold nothing to learn, so that they cost no model call.

Missing a fact is worse than wasting a call. So a turn is skipped only if every clause of the user's
is recognized as a greeting, or as a question or request that states nothing. Anything else goes to
the model, including all text in a language that is not listed here.
"""

import re

from langchain_hivemem.search import phrases
from langchain_hivemem.search.phrases import whole_words

_MAX_MESSAGE_CHARACTERS = 1000
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n")
_CLAUSE_BREAK = re.compile(r"[,;:]\s|\s[-–]\s|[—(，；：、（]")

_COURTESY = whole_words(
    r"hi|hello|hey|there|thanks?(?: you)?(?: a lot| so much| very much)?|thx|please|bye|goodbye"
    r"|ok(?:ay)?|cool|great|nice|got it"
    r"|good (?:morning|afternoon|evening|night)|how are you|hallo|danke|vielen dank|bitte|tschüss"
    r"|bonjour|salut|merci|hola|gracias|por favor|olá|obrigad[oa]|ciao|grazie|bedankt|привет"
    r"|спасибо",
    "你好|谢谢你?|再见|こんにちは|ありがとう(?:ございます)?",
)
_QUESTION = whole_words(
    r"^(?:(?:and|but|so) )?(?:(?:in|at|on|for|from|to|by) )?"
    r"(?:who|whose|what|where|when|which|how|why|is|are|was|were|do|does|did|can|could|will|would"
    r"|should|has|wer|wo|wann|wie|warum|welche[mnrs]?|qui|que|quel(?:le)?s?|où|quand|comment"
    r"|pourquoi|combien|qu['’]est|qué|quién|cuál|dónde|cuándo|cómo|cuánt[oa]s?|por qué|o que|qual"
    r"|quem|onde|quanto|chi|cosa|dove|perché|wat|waar|hoe|waarom|что|кто|где|когда|как|почему)",
    "什么|哪里|哪个|多少|怎么|是谁|何ですか|どこですか|誰ですか",
)
_QUESTION_WITHOUT_MARK = whole_words(
    r"^(?:who|what|where|when|which|how(?: many| much| long)?|why)"
    r"(?:['’]s| is| are| was| were| do| does| did| can| to)"
)
_REQUEST = whole_words(
    r"^(?:(?:can|could|would|will) you )?"
    r"(?:explain|describe|define|summari[sz]e|translate|convert|calculate|compute|solve|compare"
    r"|list|write|draft|generate|tell|give|show|find|search|look up|recommend|suggest"
    r"|erkläre?|beschreibe?|übersetze|berechne|explique|décris|traduis|calcule|explica|traduce"
    r"|calcula|spiega|traduci|объясни|переведи)(?! (?:\w+ )?(?:is|are|was|were)\b)"
)
# A "you" that only introduces a question.
_QUESTION_FRAME = whole_words(
    r"do you know(?= (?:who|what|where|when|which|how|why)\b)|(?<=what )do you mean"
)

# English questions whose subject is the user. A plain "why" or "how" takes the rest as true.
_QUESTION_PHRASE = r"(?:who|what|where|when|which|how \w+)(?: \w+){0,3}?"
_ABOUT_SELF = re.compile(
    # "Where do I live?"
    rf"(?:{_QUESTION_PHRASE} )?(?:am|are|was|were|do|did|have) (?:i|we)\b(?P<fact>.*)"
    # "What should I cook?" An object could be news, as in "What should I name the baby?"
    rf"|{_QUESTION_PHRASE} (?:can|could|should) i (?P<advice>\w+)\W*"
    # "What is my dog's name?" A third word after "my" could describe it, as in "my deaf dog".
    rf"|{_QUESTION_PHRASE}(?:['’]s| is| are| was| were| do| does| did)(?: the \w+ of)?"
    r" (?:my|our) (?P<possession>[\w'’]+(?: \w+)?)\W*",
    re.IGNORECASE,
)
# What such a question can still tell: a name, a number, a date, a second clause, or a circumstance
# such as "with asthma". A preposition at the end, as in "Who do I work for?", adds none.
_DETAIL = whole_words(
    r"(?-i:[A-Z])\w+|\w*\d\w*|today|tonight|tomorrow|yesterday|next|last|this|now|still"
    r"|and|but|or|so|that|who|which|where|when|if|unless|\w*though"
    r"|am|is|are|was|were|has|had|will"
    r"|(?:about|after|at|before|during|for|from|in|on|until|with)(?= \w)"
)
# These describe the subject of any question that has "I", as in "How do I eat well as a vegan?"
_DESCRIBES_SELF = whole_words(r"as an?|while|being|having|despite")

# Words with which a question or a request can still tell something that lasts.
_LASTING = whole_words(
    r"you|your|always|never|from now on|in (?:the )?future|any ?more|again|only|without|instead"
    r"|remember|prefer\w*|answers?|repl(?:y|ies)|responses?|since|because|given|now that"
    r"|errors?|fail\w*|crash\w*|bugs?|broken|exceptions?|hangs?|fix\w*"
    r"|du|immer|nie|weil|fehler|tu|vous|toujours|jamais|erreur|siempre|nunca|porque|sempre|mai"
    r"|erro|errore|altijd|nooit|fout|всегда|никогда|ошибк\w+",
    "你|以后|总是|记住|错误|报错|今後|エラー",
)
_REPORTS_WORK = whole_words(
    r"^(?:done|fixed|solved|resolved|decided)|root cause|decision:"
    r"|(?:i|we)(?:['’]ve| have)? (?:fixed|solved|resolved|decided|chose|chosen|picked|switched"
    r"|changed|went with|settled on)|(?:i|we)(?:['’]ll| will) (?:use|go with)"
    r"|the (?:cause|problem|issue|bug|fix|solution) was|behoben|entschieden|corrigé|décidé"
    r"|solucionad[oa]|corregid[oa]|corrigid[oa]|decidid[oa]|risolto|deciso|opgelost|besloten"
    r"|исправил\w*",
    "已修复|已解决|决定|修正しました",
)


def states_nothing(user_text: str) -> bool:
    """Return whether a user's message clearly says nothing about them or their work."""
    return len(user_text) <= _MAX_MESSAGE_CHARACTERS and all(
        map(_sentence_states_nothing, _SENTENCE_BREAK.split(user_text))
    )


def reports_work(assistant_text: str) -> bool:
    """Return whether an assistant says that it has decided or solved something."""
    return bool(_REPORTS_WORK.search(assistant_text))


def _sentence_states_nothing(sentence: str) -> bool:
    is_question = sentence.rstrip().endswith(("?", "？"))
    for part in _CLAUSE_BREAK.split(sentence):
        clause = " ".join(_COURTESY.sub(" ", part).split()).lstrip("¿¡")
        if not any(map(str.isalpha, clause)) and (is_question or not re.search(r"\d", clause)):
            continue
        if not _only_asks(clause, is_question):
            return False
    return True


def _only_asks(clause: str, has_question_mark: bool) -> bool:
    request = _REQUEST.match(clause)
    if _LASTING.search(_QUESTION_FRAME.sub("", clause[request.end() if request else 0 :])):
        return False
    if phrases.FIRST_PERSON.search(clause) and _DESCRIBES_SELF.search(clause):
        return False
    is_question = (_QUESTION if has_question_mark else _QUESTION_WITHOUT_MARK).search(clause)
    if (is_question or has_question_mark) and _only_asks_about_self(clause):
        return True
    rest = phrases.GENERAL_HELP.sub("", phrases.IMPERSONAL_REQUEST.sub("", clause))
    return bool(request or is_question) and not phrases.FIRST_PERSON.search(rest)


def _only_asks_about_self(clause: str) -> bool:
    if not (match := _ABOUT_SELF.fullmatch(clause)):
        return False
    part = str(match.lastgroup)
    # The words before the subject. The first letter is left out, because it may be a capital.
    opening = clause[1 : match.start(part)].rsplit(maxsplit=1)[0]
    if re.search(r"[A-Z\d]", opening) or phrases.FIRST_PERSON.search(f"{opening} {match[part]}"):
        return False
    # A verb of speech introduces a statement, as in "Did I mention the divorce?"
    return not (_DETAIL.search(match[part]) or phrases.SPEECH_VERB.search(match[part]))
