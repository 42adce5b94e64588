"""Text for when the user gives no data. It was written for this purpose, and describes nothing in particular.

Channel statistics hardly depend on the subject, so variety of style matters more than amount. The check at the
end of compiling uses passages that the statistics never saw. GPTQ fits far more numbers, and also reads `documents`.
"""

from __future__ import annotations

import re
from importlib import resources
from typing import NamedTuple


class Passage(NamedTuple):
    question: str
    text: str

    @property
    def sentences(self) -> list[str]:
        return re.split(r"(?<=[.!?]) ", self.text)


def _passages(blocks: str) -> tuple[Passage, ...]:
    """The built-in questions and passages. Blank lines part the blocks, and each one's first line is its question."""
    lines = (block.strip().splitlines() for block in blocks.split("\n\n"))
    return tuple(Passage(question, " ".join(text)) for question, *text in lines)


def documents() -> list[str]:
    """Longer texts of many kinds: reference prose, news, fiction, dialogue, code, markup and other scripts."""
    return (resources.files(__package__) / "documents.txt").read_text(encoding="utf-8").split("\n=====\n")


FOR_STATISTICS = _passages("""
When was the harbour wall finished?
The town grew up around a shallow bay where fishing boats sheltered from the western gales. Work on a stone
harbour wall began in 1784 and, after two collapses, was finished in 1809. Trade with Lisbon and Bergen followed,
and by the middle of the century the population had tripled. The railway later took most of that trade away.

What do plants release during photosynthesis?
Plants use the energy of sunlight to turn water and carbon dioxide into sugar, releasing oxygen as they do so.
The reactions take place in chloroplasts, which are most numerous in the upper layers of a leaf. Their rate rises
with temperature until about 35 °C, when the enzymes begin to fail. In dry weather the pores close and growth slows.

Is the film worth seeing?
I went in expecting very little and came out grinning. The script is sharp, the two leads are wonderful together,
and even the car chase feels fresh. It drags a bit in the second hour, but who cares? Easily the most charming
comedy I've seen this year!

Why did the guest complain about the hotel?
what a miserable weekend . the room smelled of damp , the shower never got warm and nobody at the desk seemed to
care . we asked twice to be moved and were told , rather rudely , that the place was full . overpriced , dirty and
not worth a second chance .

How much did quarterly revenue rise?
Shares in European carmakers fell 3.2% on Tuesday after the central bank signalled that interest rates would stay
high. One supplier said quarterly revenue rose 11% to $4.7 billion, but it cut its forecast for the year. Analysts
in Frankfurt and New York blamed weak demand from China. The euro was little changed against the dollar.

How do I fix a connection timeout?
If the client reports `ConnectionTimeout (error 504)`, first check that port 8443 is open on the proxy. Then set
retry_limit = 5 in config.yaml and restart the service. Version 2.3.1 no longer caches DNS results, so upgrading
usually helps. Logs are rotated every 24 hours and kept for a week.

How long should the dough rest?
Mix 500 g of flour with a teaspoon of salt, then stir in the yeast and enough warm water to make a soft dough.
Knead it for ten minutes and let it rest under a cloth for an hour. Bake in a very hot oven until the crust is dark
and the base sounds hollow. Don't slice it while it is still warm.

Who scored the winning goal?
Brazil led at half-time, but Japan equalised from a corner with twenty minutes left. The match seemed to be heading
for penalties when the substitute goalkeeper came forward and headed in the winner. Some 61,000 people were in the
stadium in Osaka. The teams meet again in Madrid on 14 June.

What must the tenant do before leaving?
The Tenant shall give not less than sixty (60) days' written notice before vacating the Premises. Any deposit will
be returned within one month, less the reasonable cost of repairs other than ordinary wear. Nothing in this clause
limits either party's rights under Section 12(b). Disputes shall be referred to arbitration.

What are the symptoms of iron deficiency?
Patients with iron deficiency commonly report tiredness, pale skin and shortness of breath on exertion. A blood test
showing low ferritin confirms the diagnosis in most cases. Oral supplements are effective, although about a third of
those treated experience nausea. Persistent anaemia should always be investigated further.

Where did she leave the letter?
She stood at the window until the last of the light had gone from the orchard. "You needn't wait up," he had said,
and so of course she had. At midnight she folded the letter, slid it beneath the blue jug and went quietly
upstairs. The dog did not even lift its head.

what time are we meeting tomorrow
hey, sorry i missed your call!! train was sooo late lol. can we do 7:30 tomorrow instead? i'll bring the tickets and
you get the snacks :) btw that new album is AMAZING, been playing it all day #obsessed

What is a prime number?
A prime is a whole number greater than 1 that has no divisors other than itself and 1. Euclid showed that there are
infinitely many: multiply any finite list together, add one, and no member of the list divides the result. The
chance that a number near n is prime is roughly 1/ln(n). Many simple questions about them remain open.

Which countries does the Danube pass through?
The Danube rises in the Black Forest and flows east through Austria, Hungary and Serbia before reaching the Black
Sea. Vienna, Bratislava, Budapest and Belgrade all stand on its banks. Its delta, shared by Romania and Ukraine,
shelters pelicans and hundreds of other birds. Barges carry grain, ore and fuel along most of its length.

Why did the council delay the vote?
Members of the city council postponed a vote on the housing plan after residents packed Monday's meeting. Supporters
argue that rents have doubled in a decade, while opponents fear traffic and the loss of a park. The United Nations
has called affordable housing a basic right. A revised proposal is expected in March.

Où se trouve la gare ?
La gare se trouve derrière le marché, à dix minutes à pied. Der nächste Zug nach München fährt um acht Uhr ab.
El billete cuesta doce euros y se puede comprar en la máquina. Поезд прибывает вечером. 车站就在市场后面。
""")

FOR_CHECKING = _passages("""
What causes the tides?
Tides are caused mainly by the pull of the Moon, which raises a bulge of water on each side of the Earth. The Sun adds
a smaller effect, so the range is greatest near new and full moon. In narrow bays the water can rise by more than ten
metres. Sailors have relied on printed tide tables for centuries.

Would the reviewer buy the headphones again?
These headphones arrived a day early and sound fantastic. The battery lasts all week, and they are light enough to
forget about. I would happily buy them again. A lovely, well-made product at a very fair price.

What was wrong with the novel?
The novel starts with a promising idea and then does nothing with it for four hundred pages. Every character speaks in
the same flat voice. The ending is lazy, confusing and absurd. It is a dull and deeply disappointing book.

When did the library open to the public?
The library was founded by a guild of wool merchants in Florence and opened to the public in 1571. A flood destroyed
part of the collection, but volunteers from France and Canada rescued thousands of volumes. Today it holds about two
million items. Its reading room is one of the most beautiful in Italy.

How do I reset my password?
To reset your password, choose Account and then Security from the main menu. We will send a six-digit code to the
phone number on file, which expires after 15 minutes. If no code arrives, contact support. Repeated failures will
lock the account.

How many jobs will the factory create?
The government of Mexico announced on Friday that a battery factory will be built outside Monterrey. It should create
3,500 jobs by the end of the decade, according to the World Bank. Farmers are angry about the water it will waste.
Local businesses warmly welcomed the news.

What is the dog doing?
A brown dog is running across a wet beach with a stick in its mouth. Two children in yellow coats follow at a distance.
A man is flying a kite near the rocks. Everyone seems to be having a wonderful time.

Why was the flight cancelled?
Our flight to Nairobi was cancelled because of fog, and the airline offered no help at all. We queued for five hours
and slept on the floor. Then they lost both suitcases. I have never had a worse journey.
""")
