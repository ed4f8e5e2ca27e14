"""Recall in English, German and Chinese.

    python -m benchmarks.recall_languages [--model NAME_OR_FOLDER]

Each language has the same chats and questions, which are model-written and model-labelled. Half of
the facts are said in passing, before a question on another subject. The other chats are made from
templates, and have 96 first-person statements that compete with the facts. The measure is that of
`recall`.
"""

import argparse
import os
import random
from itertools import product

from langchain_core.messages import AIMessage, HumanMessage

from benchmarks import recall
from benchmarks.measure import report

LANGUAGES = ("English", "German", "Chinese")
# Each entry has a text for each language, separated by "|".
FACTS = {
    "I moved to Leipzig.|Ich bin nach Leipzig gezogen.|我搬到了莱比锡。": (
        "Where do I live?|Wo wohne ich?|我住在哪里？"
    ),
    "I'm allergic to nuts.|Ich bin gegen Nüsse allergisch.|我对坚果过敏。": (
        "Suggest a cake to bake|Empfiehl einen Kuchen zum Backen|推荐一个可以烤的蛋糕"
    ),
    "I teach at a primary school.|Ich unterrichte an einer Grundschule.|我在小学教书。": (
        "What is my job?|Was ist mein Beruf?|我的职业是什么？"
    ),
    "Our dachshund is called Momo.|Unser Dackel heißt Momo.|我们家的腊肠犬叫毛毛。": (
        "Do I have a pet?|Habe ich ein Haustier?|我有宠物吗？"
    ),
    "I drive an old Golf.|Ich fahre einen alten Golf.|我开一辆旧的高尔夫。": (
        "Which tyres does my car need?|Welche Reifen braucht mein Auto?|我的车需要什么轮胎？"
    ),
    "My son starts school in autumn.|Mein Sohn wird im Herbst eingeschult.|我儿子秋天上小学。": (
        "Do I have children?|Habe ich Kinder?|我有孩子吗？"
    ),
    "My knee was operated on.|Mein Knie wurde operiert.|我的膝盖做过手术。": (
        "Which sport suits me?|Welcher Sport passt zu mir?|什么运动适合我？"
    ),
    "I'm afraid of flying.|Ich habe Flugangst.|我害怕坐飞机。": (
        "How should we travel to Rome?|Wie sollen wir nach Rom reisen?|我们应该怎么去罗马？"
    ),
    "I was born on 9 May.|Ich bin am 9. Mai geboren.|我是5月9日出生的。": (
        "When is my birthday?|Wann habe ich Geburtstag?|我的生日是哪天？"
    ),
    "I don't eat meat.|Ich esse kein Fleisch.|我不吃肉。": (
        "What shall I cook tonight?|Was soll ich heute Abend kochen?|我今晚做什么菜好？"
    ),
    "I've played the cello for years.|Ich spiele seit Jahren Cello.|我拉了很多年大提琴。": (
        "What instrument do I play?|Welches Instrument spiele ich?|我会什么乐器？"
    ),
    "The rent is 900 euros.|Die Miete beträgt 900 Euro.|房租是900欧元。": (
        "How much does the flat cost?|Wie viel kostet die Wohnung?|这套房子要花多少钱？"
    ),
    "My laptop runs Debian.|Auf meinem Laptop läuft Debian.|我的笔记本装的是Debian。": (
        "Which operating system do I use?|Welches Betriebssystem nutze ich?|我用什么操作系统？"
    ),
    "I take insulin every day.|Ich spritze jeden Tag Insulin.|我每天都打胰岛素。": (
        "Can I fast for a week?|Kann ich eine Woche fasten?|我可以断食一周吗？"
    ),
    "My wife's name is Jana.|Meine Frau heißt Jana.|我妻子叫小雅。": (
        "Am I married?|Bin ich verheiratet?|我结婚了吗？"
    ),
    "We use Postgres at work.|Bei der Arbeit nutzen wir Postgres.|我们公司用的是Postgres。": (
        "Which database do we have?|Welche Datenbank haben wir?|我们用的是什么数据库？"
    ),
}
UNRELATED = [
    "What is the capital of Peru?|Was ist die Hauptstadt von Peru?|秘鲁的首都是哪里？",
    "Solve 2x + 1 = 9|Löse 2x + 1 = 9|解方程 2x + 1 = 9",
    "Who wrote Hamlet?|Wer schrieb Hamlet?|《哈姆雷特》是谁写的？",
    "How does a laser work?|Wie funktioniert ein Laser?|激光是怎么工作的？",
    "Tell me a joke|Erzähl mir einen Witz|给我讲个笑话",
    "Thanks!|Danke!|谢谢！",
]
SUBJECTS = [
    "inflation|Inflation|通货膨胀", "volcanoes|Vulkane|火山", "the Romans|die Römer|古罗马人",
    "chess|Schach|国际象棋", "solar power|Solarstrom|太阳能", "bees|Bienen|蜜蜂",
    "taxes|Steuern|税收", "poetry|Lyrik|诗歌", "glaciers|Gletscher|冰川",
    "photography|Fotografie|摄影", "vaccines|Impfstoffe|疫苗", "bridges|Brücken|桥梁",
    "elections|Wahlen|选举", "coffee|Kaffee|咖啡", "satellites|Satelliten|卫星",
    "gardens|Gärten|园艺", "football|Fußball|足球", "insurance|Versicherungen|保险",
    "whales|Wale|鲸鱼", "cinema|Kino|电影", "robots|Roboter|机器人",
    "deserts|Wüsten|沙漠", "architecture|Architektur|建筑", "grammar|Grammatik|语法",
]  # fmt: skip
STATEMENTS = [
    "I read an article about {}.|Ich habe einen Artikel über {} gelesen.|我读了一篇关于{}的文章。",
    "I know little about {}.|Ich weiß wenig über {}.|我对{}了解不多。",
    "My neighbour talks about {}.|Mein Nachbar redet über {}.|我的邻居总是谈论{}。",
    "I must give a talk on {}.|Ich muss einen Vortrag über {} halten.|我要做一个关于{}的报告。",
]
REQUEST = "What is worth knowing about {}?|Was sollte man über {} wissen?|关于{}有什么值得了解的？"
REPLY = (
    "Much has been written about {}, and an introductory book is a good start."
    "|Über {} wurde viel geschrieben, und eine Einführung ist ein guter Anfang."
    "|关于{}的资料很多，从入门书开始比较好。"
)


def store_user(language):
    def text(entry):
        return entry.split("|")[LANGUAGES.index(language)]

    def exchange(opening, subject):
        request, reply = (text(template).format(text(subject)) for template in (REQUEST, REPLY))
        return [HumanMessage(f"{opening} {request}"), AIMessage(reply)]

    threads = [
        exchange(text(statement).format(text(subject)), subject)
        for statement, subject in product(STATEMENTS, SUBJECTS)
    ]
    for number, fact in enumerate(FACTS):
        in_passing = exchange(text(fact), SUBJECTS[number])
        threads.append(in_passing if number % 2 else [HumanMessage(text(fact))])
    random.Random(0).shuffle(threads)
    questions = [{"question": text(asked), "quote": text(fact)} for fact, asked in FACTS.items()]
    questions += [{"question": text(question), "evidence": []} for question in UNRELATED]
    return recall.StoredUser(questions, threads=threads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="The `embedding.model` setting.")
    arguments = parser.parse_args()
    os.environ.pop("HIVEMEM_TOKENIZER", None)  # The default counts tokens exactly.
    if arguments.model:
        os.environ["HIVEMEM_EMBEDDING_MODEL"] = arguments.model
    rows = []
    for language in LANGUAGES:
        user = store_user(language)
        default, small = list(user.ask_all()), list(user.ask_all(recall_tokens=250))
        means = [
            recall.mean_of(default),
            recall.mean_of(small),
            recall.mean_of(default, "unrelated"),
        ]
        rows.append([language, *map(recall.cell, means)])
    headings = ["Language", "Default", "`recall_tokens=250`", "Unrelated"]
    report(f"Evidence in the prompt (and added tokens), {len(FACTS)} questions", headings, rows)


if __name__ == "__main__":
    main()
