# Model-written seeds for calibration text. `requests` and `openings` start the text that a model samples
# for itself; `instructions` turn passages of any other text into chat turns.
requests:
  - Explain how vaccines train the immune system.
  - Write a Python function that merges two sorted lists, with tests.
  - A train covers 240 km in 3 hours. How long does it need for 400 km? Show the steps.
  - Write a short story about a lighthouse keeper.
  - Give me a recipe for lentil soup.
  - "Translate into French and German: The meeting was moved to Tuesday at 9:30."
  - Draft a polite email that asks a supplier for a refund.
  - What caused the fall of the Western Roman Empire?
  - "Return a JSON object for a book with the keys title, year, price and tags."
  - I feel tired every afternoon. What could I change?
  - Write a SQL query for the five customers with the largest orders last year.
  - Compare electric and petrol cars in a table.
  - Hi! How are you today?
  - Plan three days in Lisbon on a small budget.
  - Why does this C loop never end? for (unsigned i = 10; i >= 0; i--) sum += i;
  - Write a poem about the first snow.
  - Write a bash script that renames every .txt file in a folder.
  - What is the difference between a stock and a bond?
  - "Rewrite more formally: hey, can't make it tomorrow, sorry!"
  - How do I train for a 10 km run?
openings:
  - "The history of the"
  - "import os\nimport sys\n\n\ndef"
  - "In 1987, the"
  - "Abstract\n\nWe study"
  - "\"Wait,\" she said,"
  - "#include <stdio.h>\n\nint"
  - "The city council voted on Monday"
  - "The species is found in"
  - "function render(items) {\n"
  - "Step 1:"
  - "Theorem 2. Let"
  - "The album was released"
  - "class Config:\n    \"\"\""
  - "La ciudad de"
  - "The second season of"
  - "# Installation\n\n"
  - "def parse(path):\n"
  - "She was born in"
  - "The battle began at"
  - "Scientists have found"
instructions:
  - "Continue this text:"
  - "What comes next?"
  - "Read the passage below and go on from there."
  - "Can you tell me more about this?"
