import pytest

from tests.notes.learning.helpers import learning_agent, learning_model, queued, say


@pytest.mark.parametrize(
    ("text", "reply", "calls"),
    [
        ("Hi! Who painted Guernica?", "Picasso.", 0),
        ("Thanks a lot, bye", "Bye.", 0),
        ("how do I reverse a list", "Call reverse.", 0),
        ("Could you explain inflation, please?", "Prices rise.", 0),
        ("Tell me a story about a fox", "Once upon a time.", 0),
        ("Wie hoch ist die Zugspitze?", "2962 m.", 0),
        ("¿Dónde está Quito?", "En Ecuador.", 0),
        ("长城有多少公里？", "两万多。", 0),
        ("Do you know who built Petra?", "The Nabataeans.", 0),
        ("What do you mean by entropy?", "Disorder.", 0),
        ("Where do I live?", "In Oslo.", 0),
        ("who do i work for", "Acme.", 0),
        ("How tall am I?", "180 cm.", 0),
        ("What is my niece's name?", "Ida.", 0),
        ("What should I cook?", "Rice.", 0),
        ("As a vegetarian, what should I cook?", "Rice.", 1),
        ("What should I cook as a vegetarian?", "Rice.", 1),
        ("How do I get enough iron as a vegetarian?", "Lentils.", 1),
        ("What should I name the baby?", "Ida.", 1),
        ("What does my diabetic cat eat?", "Meat.", 1),
        ("Which of my twins do I wake?", "Both.", 1),
        ("Which Tesla do I charge?", "Either.", 1),
        ("Where did I park my van?", "Outside.", 1),
        ("When is my Tokyo trip?", "In May.", 1),
        ("Am I fit to dive with asthma?", "Ask a doctor.", 1),
        ("Do I qualify at 67?", "Yes.", 1),
        ("Did I mention the divorce?", "No.", 1),
        ("Why do I get migraines?", "Stress.", 1),
        ("How did I get diabetes?", "It varies.", 1),
        ("Can we use metric units?", "Yes.", 1),
        ("Do you know that Anna got married?", "No.", 1),
        ("Can my diabetic cat eat tuna?", "A little.", 1),
        ("Vegan here, what is seitan?", "Gluten.", 1),
        ("Who painted Guernica? Moving to Spain in May.", "Picasso.", 1),
        ("Did you know that Anna got married?", "No.", 1),
        ("Could you stop using emojis?", "Yes.", 1),
        ("Write in German from now on", "Gut.", 1),
        ("Will is the new manager", "Noted.", 1),
        ("List price is 40", "Noted.", 1),
        ("What matters is speed", "Noted.", 1),
        ("555 0134", "Noted.", 1),
        ("Why does the deploy hang?", "The pool is too small.", 1),
        ("Find a carrier", "I chose DHL, which is cheaper.", 1),
        ("Soy celíaca, ¿qué puedo cenar?", "Arroz.", 1),
        ("Czy mój chory kot może jeść tuńczyka?", "Tak.", 1),
        ("我对花生过敏，吃什么好？", "米饭。", 1),
    ],
)
def test_only_a_turn_that_clearly_holds_nothing_costs_no_call(ada, text, reply, calls):
    say(learning_agent(ada, llm := learning_model(), [reply]), text)
    ada.close()
    assert len(llm.prompts) == calls
    assert [row["learned"] for row in queued(ada)] == [True, True]
