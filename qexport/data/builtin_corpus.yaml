# Requests with their answers, all written by a language model, to calibrate on. They are no source of facts.
# Every sixth is held out for the quality report. Any change to this file changes what an offline export gives.
Write an encyclopedia entry on the Battle of Hastings.: |
  The Battle of Hastings was fought on 14 October 1066 between the Norman army of William, Duke of Normandy, and an English army under King Harold Godwinson. It took place about 7 miles (11 km) northwest of Hastings, near the present town of Battle in East Sussex, and ended in a decisive Norman victory.

  = = Background = =

  When Edward the Confessor died childless in January 1066, Harold was crowned within a day, but his claim was disputed both by William and by Harald Hardrada of Norway. The Norwegians landed first. They defeated the northern earls at Fulford on 20 September, and were themselves destroyed at Stamford Bridge five days later. While Harold was still in Yorkshire, William crossed the Channel and came ashore at Pevensey on 28 September, forcing the king to march south and gather fresh troops as he went.

  = = Battle = =

  The size of neither army is known; modern estimates range from 5,000 to 13,000 men on each side. The English fought almost entirely on foot and formed a shield wall along a ridge, whereas roughly half of the invaders were cavalry and archers. Fighting began at about 9 am and lasted until dusk. Early attacks made little impression, and at one point a rumour that the duke had been killed caused his left wing to retreat. According to William of Poitiers, the Normans later feigned flight twice in order to draw their opponents off the high ground. Harold's death, probably late in the afternoon, led to the collapse of his army. William was crowned at Westminster on Christmas Day.
Write a Python class for a least-recently-used cache, and show how to use it.: |
  ```python
  from collections import OrderedDict


  class LRUCache:
      """Keeps the most recently used items, up to a fixed capacity."""

      def __init__(self, capacity=128):
          if capacity <= 0:
              raise ValueError("capacity must be positive, got %r" % capacity)
          self.capacity = capacity
          self._items = OrderedDict()
          self.hits = self.misses = 0

      def get(self, key, default=None):
          try:
              value = self._items[key]
          except KeyError:
              self.misses += 1
              return default
          # Mark the key as the newest.
          self._items.move_to_end(key)
          self.hits += 1
          return value

      def put(self, key, value):
          self._items[key] = value
          self._items.move_to_end(key)
          while len(self._items) > self.capacity:
              self._items.popitem(last=False)

      def __len__(self):
          return len(self._items)


  if __name__ == "__main__":
      cache = LRUCache(capacity=2)
      cache.put("a", 1)
      cache.put("b", 2)
      cache.get("a")
      cache.put("c", 3)  # evicts "b"
      print(cache.get("b"), len(cache))
  ```

  This prints `None 2`. Both operations take constant time on average.
Tell me about Hurricane Andrew.: |
  Hurricane Andrew was a compact but extremely powerful Atlantic hurricane that struck the Bahamas, Florida and Louisiana in August 1992. It developed from a tropical wave on August 16, and was upgraded to a tropical storm the following day. Strong wind shear nearly caused it to dissipate on August 20, but conditions improved as it turned westward, and it intensified rapidly. On August 23 the storm peaked with maximum sustained winds of 175 mph (280 km/h).

  Andrew made landfall near Homestead, south of Miami, early on August 24 with a central pressure of 922 mbar (27.23 inHg). It crossed the peninsula in about four hours, emerged into the Gulf of Mexico, and moved ashore again near Morgan City as a Category 3 hurricane. In Dade County alone more than 25,000 houses were destroyed and another 100,000 were damaged, leaving at least 160,000 people homeless. Overall, the storm caused 65 deaths and about $27.3 billion in damage (1992 USD), which made it the costliest in the history of the United States until Katrina in 2005.

  The federal response was widely criticized as slow. Several insurance companies became insolvent, and the state subsequently adopted one of the strictest building codes in the country. The name was retired by the World Meteorological Organization in the spring of 1993, and replaced with Alex. In 2002, after a reanalysis of the data, the National Hurricane Center reclassified the Florida landfall as Category 5.
What is known about the history and reception of the album Rumours?: |
  Rumours is the eleventh studio album by the British-American rock band Fleetwood Mac, released on 4 February 1977 by Warner Bros. Records. Most of it was recorded during 1976 at the Record Plant in Sausalito, California, and it was produced by the band with Ken Caillat and Richard Dashut. The group hoped to build on the commercial success of their previous record, but the sessions were marked by the breakup of two relationships within the band, which shaped many of the lyrics.

  Four singles were issued in the United States: "Go Your Own Way", "Dreams", "Don't Stop" and "You Make Loving Fun". Each reached the top ten of the Billboard Hot 100, and "Dreams" became the band's only number one there. "The Chain", which was assembled from fragments of several rejected songs, is the only track credited to all five members. Musically, the album combines acoustic and electric instruments with layered vocal harmonies, and has been described as soft rock.

  Contemporary reviews were largely positive; critics praised the production and the contrast between the cheerful melodies and the bitter words. The album spent 31 non-consecutive weeks at the top of the American chart, also reached number one in the United Kingdom, Canada and Australia, and won the Grammy Award for Album of the Year in 1978. It has since sold more than 40 million copies worldwide. A remastered edition with outtakes and demos followed in 2004.
I have a job interview on Thursday and I'm really nervous. Any advice?: |
  Feeling nervous is completely normal, and it usually means that you care about the result. A little preparation will take the edge off:

  1. **Read the job description again.** For each requirement, think of one real example from your own work or studies.
  2. **Practise out loud.** Answers that seem clear in your head often come out tangled the first time. Try "Tell me about yourself" until it takes about a minute.
  3. **Prepare two or three questions.** You could ask what a typical week looks like, or how success is measured in the first six months.
  4. **Sort out the practical things the day before.** Check the route or test your camera, and lay out what you'll wear.

  During the interview, it's fine to pause. Saying "Let me think about that for a moment" sounds thoughtful, not slow. If you don't know something, say so, and explain how you would find out.

  If your heart is racing beforehand, breathe in for four seconds and out for six, five or six times. And remember that they've already read your application and liked it enough to meet you!

  Would you like to do a short practice round? Tell me what the role is, and I'll ask the questions.
Describe the Panama Canal and how it was built.: |
  The Panama Canal is an artificial waterway, 82 km (51 mi) long, that connects the Caribbean Sea with the Pacific Ocean. Locks at each end lift ships to Gatun Lake, 26 m (85 ft) above sea level, which was created by damming the Chagres River. The passage spares vessels the long and dangerous route around Cape Horn.

  A French company led by Ferdinand de Lesseps began work in 1881 on a canal at sea level. The project was poorly prepared for the rainy season, for landslides in the Culebra Cut, and above all for malaria and yellow fever, whose transmission by mosquitoes was not yet understood. An estimated 22,000 workers had died by the time the company went bankrupt in 1889, and the ensuing scandal brought down several politicians in Paris.

  The United States took over in 1904, shortly after supporting Panama's separation from Colombia. Its engineers abandoned the original design in favour of locks, rebuilt the railway, and carried out an extensive sanitation campaign. The majority of the labourers were recruited in the West Indies, particularly Barbados. The canal opened on 15 August 1914, at a cost of some $375 million. Control was transferred to Panama at the end of 1999 under treaties signed in 1977, and a third, wider set of locks began commercial operation in June 2016. Annual traffic has risen from about 1,000 ships in the first year to more than 13,000.
Give me an overview of the fly agaric as a species.: |
  Amanita muscaria, commonly known as the fly agaric, is a basidiomycete fungus in the family Amanitaceae. It was described by Carl Linnaeus in 1753 as Agaricus muscarius, and given its current name by Lamarck in 1783. The specific epithet is derived from the Latin musca, meaning "fly", and refers to its former use as an insecticide.

  The fruit body emerges from the soil as a white egg, enclosed in a warty veil. The cap is at first hemispherical and later flattens, reaching 8 to 20 cm (3 to 8 in) in diameter. It is bright red and covered with white patches, although these may be washed off by heavy rain. The gills are free and white, as is the spore print. The stem measures 5–20 cm by 1–2 cm, and has a ring and a bulbous base. The spores are oval, smooth and 9–13 by 6.5–9 μm.

  Native to temperate and boreal forests throughout the Northern Hemisphere, the species forms mycorrhizal associations with birch, pine, spruce and fir. It has been introduced accidentally to Australia, New Zealand and South Africa together with plantation seedlings. Molecular studies published in 2006 suggest that it is actually a complex of several distinct lineages. The mushroom is poisonous, and should not be eaten, though fatal cases are rare. It is a familiar motif in children's books, garden ornaments and video games.
Write a JavaScript function that fetches JSON and retries with backoff.: |
  ```javascript
  const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

  /**
   * Fetch JSON, retrying on network errors and 5xx responses.
   * @param {string} url
   * @param {{retries?: number, delay?: number}} options
   */
  export async function fetchJson(url, { retries = 3, delay = 250 } = {}) {
    let lastError;
    for (let attempt = 0; attempt <= retries; attempt++) {
      if (attempt > 0) {
        await sleep(delay * 2 ** (attempt - 1));
      }
      let response;
      try {
        response = await fetch(url, { headers: { Accept: "application/json" } });
      } catch (error) {
        lastError = error;
        continue;
      }
      if (response.ok) {
        return response.json();
      }
      lastError = new Error(`Request failed with status ${response.status}`);
      if (response.status < 500) break; // retrying would not help
    }
    throw lastError;
  }
  ```

  With the defaults it waits 250, 500 and 1000 ms between attempts. Note that `fetch` only rejects when the network fails, so you have to check `response.ok` yourself.
Summarize the career of the battleship HMS Dreadnought.: |
  HMS Dreadnought was a battleship of the Royal Navy whose design made all earlier capital ships obsolete. She was laid down at Portsmouth Dockyard on 2 October 1905, launched on 10 February 1906 and commissioned in December of that year. Admiral Sir John Fisher, the First Sea Lord, was the driving force behind her construction.

  The ship had an overall length of 527 feet (160.6 m), a beam of 82 feet (25 m), and displaced 18,120 long tons at normal load. She was the first battleship to be powered by steam turbines, which drove four shafts using steam from eighteen water-tube boilers and gave her a top speed of 21 knots (39 km/h; 24 mph). Her main armament consisted of ten 12-inch (305 mm) guns in five twin turrets, three on the centreline and one on each side of the superstructure. The waterline belt was up to 11 inches thick. Her crew numbered between 700 and 810 officers and ratings.

  From 1907 to 1911 she served as flagship of the Home Fleet. At the outbreak of the First World War she was assigned to the 4th Battle Squadron in the North Sea, and on 18 March 1915 she rammed and sank the German submarine U-29. She was being refitted at the time of the Battle of Jutland, and did not take part. Reduced to reserve in 1919, she was sold for scrap two years later.
Who was Marie Curie?: |
  Marie Skłodowska-Curie (7 November 1867 – 4 July 1934) was a Polish and naturalised French physicist and chemist who carried out pioneering research on radioactivity. She was the first woman to win a Nobel Prize, and remains the only person to have won it in two different sciences.

  She was born in Warsaw, then part of the Russian Empire, the youngest of five children of two teachers. Since women were not admitted to the university there, she attended clandestine classes and worked for several years as a governess to support her elder sister. In 1891 she moved to Paris, where she earned degrees in physics and mathematics while living in considerable poverty. She married Pierre Curie in 1895, and the couple had two daughters, Irène and Ève.

  Following Henri Becquerel's discovery that uranium salts emit rays, she showed that the effect depended only on the quantity of the element present. In 1898 the Curies announced two new elements, polonium and radium. After her husband was killed in a street accident in 1906, she was appointed to his chair, becoming the first female professor at the Sorbonne. During the war she organised mobile X-ray units for field hospitals, and trained some 150 women to operate them. She died at the age of 66 of aplastic anaemia, probably caused by her long exposure to radiation. In 1995 her remains were transferred to the Panthéon.
A tank is filled by one pipe in 6 hours and by another in 4. A drain empties it in 12. How long does it take with all three open?: |
  Let's work with rates, measured in tanks per hour.

  **Step 1: Write down each rate.**
  - The first pipe fills 1/6 of the tank per hour.
  - The second pipe fills 1/4.
  - The drain removes 1/12.

  **Step 2: Add them, using the common denominator 12.**

  $$\frac{1}{6} + \frac{1}{4} - \frac{1}{12} = \frac{2 + 3 - 1}{12} = \frac{4}{12} = \frac{1}{3}$$

  **Step 3: Solve for the time.** If $t$ is the number of hours, then $t \cdot \frac{1}{3} = 1$, so $t = 3$.

  The tank is full after **3 hours**.

  To check this, suppose that the tank holds 1,200 litres. The pipes deliver 200 + 300 = 500 litres per hour and the drain takes away 100, which leaves 400. Indeed, 1,200 ÷ 400 = 3. With the drain closed, it would take 1,200 ÷ 500 = 2.4 hours, or 2 hours and 24 minutes.
Write a bash script that backs up a folder and keeps the last seven copies.: |
  ```bash
  #!/usr/bin/env bash
  set -euo pipefail

  if [[ $# -ne 2 ]]; then
      echo "usage: $0 SOURCE DESTINATION" >&2
      exit 2
  fi

  source_dir=$1
  backup_dir=$2
  keep=7

  mkdir -p "$backup_dir"
  archive="$backup_dir/backup-$(date +%Y%m%d-%H%M%S).tar.gz"
  tar -czf "$archive" -C "$source_dir" .
  echo "Wrote $archive"

  # The names sort by date, so the oldest come first.
  archives=("$backup_dir"/backup-*.tar.gz)
  extra=$(( ${#archives[@]} - keep ))
  for (( i = 0; i < extra; i++ )); do
      echo "Removing ${archives[i]}"
      rm -- "${archives[i]}"
  done
  ```

  Save it as `backup.sh` and make it executable with `chmod +x backup.sh`. To run it every night at half past two, add a line that starts with `30 2 * * *` to your crontab. It is worth restoring from an archive once, to be sure that the backup holds what you expect.
Explain how the video game Ocarina of Time was developed and received.: |
  The Legend of Zelda: Ocarina of Time is an action-adventure game developed and published by Nintendo for the Nintendo 64. It was released in Japan and North America in November 1998, and was the first entry in the series to use 3D graphics. The player controls Link, who travels between two periods of time in order to stop Ganondorf from obtaining a sacred relic known as the Triforce.

  = = Gameplay = =

  The world consists of a large central field that connects towns and dungeons. Each dungeon contains puzzles, a new item and a boss, and some areas can only be reached as a child or as an adult. A targeting system allows the player to lock on to an enemy and circle around it, while a single button performs different actions depending on the context. Twelve melodies can be learned, which are used to teleport, to change the weather or to summon a horse.

  = = Development and reception = =

  Work began alongside Super Mario 64, under producer Shigeru Miyamoto, with music composed by Koji Kondo. The title was originally intended for a disk drive add-on, but was moved to a 32-megabyte cartridge, at the time the largest that the company had made. It received perfect scores from numerous publications, including Famitsu and Edge, and sold over seven million copies. Reviewers singled out the level design and sound, although some complained that the Water Temple was frustrating. A direct sequel, Majora's Mask, appeared in 2000.
What was U.S. Route 66?: |
  U.S. Route 66 (US 66) was one of the original highways of the United States Numbered Highway System. Established on November 11, 1926, it ran for 2,448 miles (3,940 km) from Chicago, Illinois, to Santa Monica, California, passing through Missouri, Kansas, Oklahoma, Texas, New Mexico and Arizona.

  From its eastern terminus near Lake Michigan, the road headed southwest through Joliet and Springfield before crossing the Mississippi River at St. Louis. It then climbed through the Ozarks, clipped the corner of Kansas for 13 miles, and continued by way of Tulsa to Oklahoma City, where it turned west. Beyond Amarillo and Albuquerque it ran parallel to the Santa Fe Railway across the high desert, entering California at Needles. Much of the route was initially gravel or graded dirt, and paving was not completed until 1938. Several sections were realigned over the years to bypass town centers and steep grades.

  During the 1930s the highway carried thousands of families who were fleeing the Dust Bowl, a journey described by John Steinbeck in The Grapes of Wrath. After World War II it became popular with tourists, and supported a large number of motels, diners and filling stations. Its decline began with the Federal-Aid Highway Act of 1956. The last segment was bypassed by Interstate 40 in 1984, and the designation was removed the following year. Some surviving portions are listed on the National Register of Historic Places.
Can you help me write an email to my landlord? The heating has been broken for five days.: |
  Of course. Here's a draft that is polite but firm:

  **Subject:** Urgent: heating still not working at [address]

  Dear [name],

  I am writing to follow up on the broken heating, which I first reported on [date]. It has now been out of order for five days, and the temperature inside has dropped to around 12 °C at night.

  Could you please arrange for a repair by [date], and let me know today when the technician will come? I can be at home on weekday mornings. If the repair will take longer, I would be grateful if you could provide portable heaters in the meantime.

  Thank you for your help.

  Kind regards,
  [your name and phone number]

  A few tips: keep a copy of every message, and take a dated photo of a thermometer. In many places a landlord is legally required to fix the heating quickly, but the rules vary, so check with a local tenants' association before you withhold any rent.
Describe the planet Neptune and its discovery.: |
  Neptune is the eighth and most distant known planet from the Sun, which it orbits once every 164.8 years at an average distance of 30.1 astronomical units (4.5 billion km). It has 17 times the mass of Earth, and is slightly more massive, but smaller, than Uranus. Its atmosphere is composed primarily of hydrogen and helium, with traces of methane that absorb red light and contribute to its blue colour.

  The planet is not visible to the naked eye, and was the first to be found by mathematical prediction. Irregularities in the motion of Uranus had led astronomers to suspect the influence of an unknown body, whose position was calculated independently by John Couch Adams and Urbain Le Verrier. On the night of 23 September 1846, Johann Galle located it from the Berlin Observatory within one degree of the place that Le Verrier had indicated. A dispute over priority followed between Britain and France. The largest moon, Triton, was discovered only seventeen days later; because its orbit is retrograde, it is thought to have been captured from the Kuiper belt.

  Voyager 2, which flew past on 25 August 1989, is the only spacecraft to have visited. It confirmed the existence of a faint ring system, and recorded winds of up to 2,100 km/h, the strongest in the Solar System. The temperature at the cloud tops is close to 55 K (−218 °C). For reasons that remain unclear, Neptune radiates more than twice as much energy as it receives.
Write about the architecture of Durham Cathedral.: |
  Durham Cathedral stands on a wooded peninsula formed by a loop of the River Wear, in the north-east of England. The present building was begun in 1093 under Bishop William de St-Calais to house the shrine of Saint Cuthbert, whose remains had been carried there by monks from Lindisfarne a century earlier. It was substantially complete by 1133, and is regarded as one of the finest examples of Romanesque architecture in Europe.

  The church is built of local sandstone on a cruciform plan, with a central tower and two western towers. In the nave, massive compound piers alternate with round columns, which are incised with chevrons and other geometric patterns. The ribbed vault, with its pointed transverse arches, is among the earliest of its kind, and anticipates the Gothic style by several decades. The Galilee Chapel was added at the west end in the 1170s, and contains the tomb of Bede. In the 13th century the original apse, which had become unsafe, was replaced by the Chapel of the Nine Altars.

  The shrine was destroyed in 1538 on the orders of Henry VIII, and the Benedictine priory was dissolved soon afterwards. In 1650 Oliver Cromwell used the building to confine about 3,000 Scottish prisoners, many of whom died there. Restoration in the late 18th century removed several inches of weathered stone from the exterior, and was condemned by antiquarians. Together with the neighbouring castle, the cathedral was designated a World Heritage Site in 1986.
How do vaccines work? Keep it simple please.: |
  A vaccine gives your immune system a safe rehearsal.

  When a germ enters your body for the first time, your defences need a week or two to work out how to fight it. During that time you can become seriously ill. Afterwards, though, your body keeps "memory cells" that recognise the germ, so the next time it responds within days, often before you notice anything.

  A vaccine creates that memory without the illness. It contains something that looks like the germ but can't cause the disease in a healthy person, for example:

  - a weakened or killed version of it,
  - a single protein from its surface, or
  - instructions that let your own cells make that protein for a short time.

  A sore arm or a mild fever the next day is a sign that your immune system is reacting. Some vaccines need more than one dose, because the memory gets stronger each time, and others, like the flu shot, are updated because the virus keeps changing.

  When most people in a community are protected, the germ has trouble spreading, which also shields newborn babies and others who can't be vaccinated. If you're wondering which ones you need, your doctor or pharmacist can check your records.
Implement a growable array of integers in C.: |
  ```c
  #include <stdio.h>
  #include <stdlib.h>

  typedef struct {
      int *data;
      size_t length;
      size_t capacity;
  } Vector;

  /* Returns 0 on success, and -1 if there is no memory. */
  static int vector_push(Vector *v, int value)
  {
      if (v->length == v->capacity) {
          size_t capacity = v->capacity ? 2 * v->capacity : 8;
          int *data = realloc(v->data, capacity * sizeof *data);
          if (data == NULL)
              return -1;
          v->data = data;
          v->capacity = capacity;
      }
      v->data[v->length++] = value;
      return 0;
  }

  int main(void)
  {
      Vector squares = {0};
      for (int i = 1; i <= 100; i++) {
          if (vector_push(&squares, i * i) != 0) {
              fprintf(stderr, "out of memory\n");
              free(squares.data);
              return EXIT_FAILURE;
          }
      }
      printf("%zu items, the last is %d\n", squares.length, squares.data[99]);
      free(squares.data);
      return EXIT_SUCCESS;
  }
  ```

  Doubling the capacity makes the average cost of a push O(1). The result of `realloc` goes into a temporary variable, so that the old block is not lost if the call fails.
What happened in the 1966 World Cup final?: |
  The final of the 1966 FIFA World Cup was played between England and West Germany at Wembley Stadium in London on 30 July, in front of 96,924 spectators. The hosts, managed by Alf Ramsey, had reached the match without conceding a goal from open play, having beaten Argentina 1–0 in the quarter-finals and Portugal 2–1 in the semi-finals. Ramsey named an unchanged side, leaving out the striker Jimmy Greaves, who had recovered from an injury sustained in the group stage.

  Helmut Haller opened the scoring in the 12th minute after a weak defensive header, but Geoff Hurst equalised six minutes later from a free kick taken by the captain, Bobby Moore. The teams remained level until the 78th minute, when Martin Peters put England ahead from close range. With less than a minute remaining, Wolfgang Weber forced the ball home after a goalmouth scramble, sending the game into extra time.

  In the 101st minute Hurst's shot struck the underside of the crossbar and bounced down. The Swiss referee consulted his linesman and awarded a goal, a decision that has been debated ever since. Hurst completed his hat-trick in the closing seconds to make the score 4–2. The match was watched by more than 32 million television viewers in the United Kingdom. Both the manager and, much later, the scorer of the three goals were knighted. The two sides met again in the 1970 tournament, when West Germany came from two goals down to win 3–2.
Tell me about the poet Li Bai and the period he lived in.: |
  Li Bai (701–762), also known as Li Po, was a Chinese poet of the Tang dynasty. About a thousand poems are attributed to him, and since his own lifetime he has been ranked among the greatest writers in the language. Little is certain about his origins; his family appears to have lived in Central Asia, and moved to Sichuan when he was a small child.

  In his mid-twenties he left home and sailed down the Yangtze, beginning a life of wandering. Unlike most educated men of his class, he never sat the civil service examinations. He was nevertheless summoned to the capital, Chang'an, in 742, where Emperor Xuanzong gave him a post at the Hanlin Academy. He was dismissed less than two years later, possibly as a result of intrigue at court. When the An Lushan Rebellion broke out in 755, he joined the staff of a prince who was afterwards accused of treason, and was sentenced to exile in the far southwest. A general amnesty reached him before he arrived.

  His verse celebrates friendship, solitude, wine and the natural world, and is strongly influenced by Taoism. He preferred older, freer forms to the strict regulated style of his contemporaries. Later critics often contrasted his apparent spontaneity with the moral seriousness of the younger poets of the age. According to a popular legend, he drowned while reaching from a boat for the reflection of the moon. Translations by Ezra Pound, published in 1915, had a considerable influence on modern poetry in English.
Translate into French, German and Spanish. The train to the airport leaves every twenty minutes, and tickets can be bought at the machine.: |
  **French:** Le train pour l'aéroport part toutes les vingt minutes, et les billets peuvent être achetés au distributeur.

  **German:** Der Zug zum Flughafen fährt alle zwanzig Minuten, und Fahrkarten können am Automaten gekauft werden.

  **Spanish:** El tren al aeropuerto sale cada veinte minutos, y los billetes se pueden comprar en la máquina.

  In Latin America, "boletos" is more common than "billetes". Here are a few more phrases that may come in handy:

  | English | French | German | Spanish |
  |---|---|---|---|
  | Which platform? | Quel quai ? | Welches Gleis? | ¿Qué andén? |
  | One way | Aller simple | Einfache Fahrt | Solo ida |
  | Is this seat free? | Cette place est libre ? | Ist dieser Platz frei? | ¿Está libre este asiento? |
  | Thank you very much | Merci beaucoup | Vielen Dank | Muchas gracias |

  If you travel further east, "thank you" is спасибо in Russian, 谢谢 in Chinese and ありがとう in Japanese. Have a good trip! 🚆
Give an account of the production of the film Jaws.: |
  Jaws is a 1975 American thriller film directed by Steven Spielberg and based on the novel by Peter Benchley. It stars Roy Scheider as the police chief of a summer resort who, with the help of a marine biologist (Richard Dreyfuss) and a professional shark hunter (Robert Shaw), pursues a great white shark that has been attacking swimmers. The town's mayor, fearing for the tourist season, initially refuses to close the beaches.

  Principal photography began in May 1974 on the island of Martha's Vineyard, Massachusetts. The director insisted on shooting at sea rather than in a tank, and the production was plagued by bad weather, passing sailboats and repeated failures of the three mechanical sharks. A schedule of 55 days stretched to 159, and the budget more than doubled to $9 million. The script was often rewritten on the night before a scene was filmed. Because the models were so unreliable, the creature's presence is mostly suggested, by the camera's point of view and by John Williams's two-note theme; many critics have since argued that this restraint is what makes the film effective.

  Universal Pictures opened it on June 20 in more than 400 theaters, supported by an unprecedented campaign of television advertising. It became the highest-grossing film of all time until the release of Star Wars two years later, and won three Academy Awards, for editing, score and sound. Three sequels were made, none of them involving Spielberg, and all were less well received.
Describe the emperor penguin.: |
  The emperor penguin (Aptenodytes forsteri) is the tallest and heaviest of all living penguins, and is endemic to Antarctica. Adults stand about 100 cm (39 in) tall and weigh from 22 to 45 kg (49 to 99 lb), depending on the time of year. The sexes are similar in plumage, with a black head and back, a white belly and yellow patches at the sides of the neck. The species was described in 1844 by the English zoologist George Robert Gray.

  It is the only penguin that breeds during the Antarctic winter. In March and April the birds walk up to 120 km across the sea ice to colonies that may contain several thousand pairs. The female lays a single egg, transfers it to the male, and returns to the ocean to feed. He incubates it on his feet for around 65 days, during which he eats nothing and loses nearly half of his body weight. To survive temperatures of −40 °C, the males huddle together, and take turns on the exposed edge of the group. Parents and chicks find one another by their calls.

  The diet consists mainly of fish, supplemented by krill and squid. Dives of more than 500 m, lasting over 20 minutes, have been recorded. Predators include leopard seals and orcas, while giant petrels take many chicks. A satellite survey in 2009 put the population at roughly 595,000 adults, but it is expected to decline as the sea ice becomes less stable.
I have tables of customers and orders. Write SQL for the best customers of 2023, and return the result as JSON too.: |
  ```sql
  SELECT c.id,
         c.company,
         COUNT(o.id)  AS order_count,
         SUM(o.total) AS revenue
  FROM customers AS c
  JOIN orders AS o ON o.customer_id = c.id
  WHERE o.created_at >= '2023-01-01'
    AND o.created_at <  '2024-01-01'
    AND o.status <> 'cancelled'
  GROUP BY c.id, c.company
  HAVING COUNT(o.id) >= 2
  ORDER BY revenue DESC
  LIMIT 5;
  ```

  `WHERE` filters rows before they are grouped, and `HAVING` filters the groups. An index on `orders (customer_id, created_at)` will help if the table is large.

  I can't run the query on your database, but your API could return the rows in this form:

  ```json
  {
    "year": 2023,
    "currency": "EUR",
    "customers": [
      {"id": 1042, "order_count": 17, "revenue": 28450.75, "active": true},
      {"id": 87, "order_count": 9, "revenue": 19980.0, "active": false}
    ],
    "next_page": null
  }
  ```
How did the Byzantine Empire fare under Justinian?: |
  Justinian I ruled the Eastern Roman Empire from 527 until his death in 565. Born to a peasant family in the Balkans, he owed his advancement to his uncle Justin, a soldier who had risen to the throne in 518. The principal source for the reign is the historian Procopius, who praised the emperor in his published works and attacked him savagely in the so-called Secret History.

  In January 532 rioting between the factions of the hippodrome turned into an open revolt, and much of Constantinople was burned. The emperor is said to have considered flight, but to have been dissuaded by his wife Theodora; his troops then massacred some 30,000 people. The destruction allowed him to rebuild the church of Hagia Sophia on a far grander scale. Meanwhile, a commission of jurists compiled the body of Roman law that later became the foundation of most European legal systems.

  Having bought peace with Persia, he sent his general Belisarius against the Vandals, whose kingdom in North Africa fell within a year. The conquest of Italy proved much more difficult. Although Rome was taken in 536 and Ravenna in 540, the Ostrogoths rallied under Totila, and the war dragged on for nearly two decades, devastating the peninsula. An outbreak of plague in 541–542 further reduced the empire's manpower and revenue. Most of Italy was lost to the Lombards within a few years of his death, and modern historians remain divided over whether his campaigns strengthened the state or exhausted it.
Write a very short story about a lighthouse.: |
  The supply boat was nine days late, and the keeper had begun to talk to the lamp.

  "You'll have to make do," she told it, pouring in half of the usual oil. "We both will."

  That night the wind swung round to the north. She climbed the hundred and twelve steps, wiped the salt from the glass, and saw, far out beyond the reef, a single green light rising and falling. It was too close. She looked at the last can of oil, which was meant to see her through the week, and emptied it into the tank without letting herself think.

  The beam swept out, white and enormous. For a long time nothing changed. Then, slowly, the green light turned to red, and slid away towards the open channel.

  In the morning there was a boat at the landing, and a man in a wet coat was stacking crates on the rocks.

  "Sorry we're late," he called. "Nearly didn't find you at all. Is there anything you're short of?"

  She thought about it. "Tea," she said.
What are the properties and uses of tungsten?: |
  Tungsten is a chemical element with the symbol W and atomic number 74. It is a hard, greyish-white metal with the highest melting point of any metal, at 3,422 °C (6,192 °F), and a density of 19.25 g/cm3, comparable to that of gold. The name comes from the Swedish for "heavy stone", while the symbol is derived from the alternative name wolfram.

  Carl Wilhelm Scheele obtained a new acid from the mineral now called scheelite in 1781, and two years later the Spanish brothers Juan José and Fausto Elhuyar isolated the element by reducing its oxide with charcoal. Natural tungsten consists of five isotopes. Its most common oxidation state is +6, although all states from −2 upward are known. The metal resists attack by most acids at room temperature, but oxidizes in air when it is red hot. Because it cannot practically be cast, it is usually produced as a powder and then sintered.

  About half of the world's output is used to make tungsten carbide for cutting tools and mining equipment. Other applications include high-speed steels, welding electrodes, radiation shielding and, formerly on a large scale, the filaments of incandescent lamps. During the Second World War the deposits of neutral Portugal were the subject of intense diplomatic pressure from both sides. Today China accounts for more than 80 percent of production, followed by Vietnam and Russia. It is the heaviest element known to have a biological role, occurring in the enzymes of certain bacteria and archaea.
Write a Python script that reads a CSV file and prints statistics for one column, with a test.: |
  ```python
  import csv
  import statistics
  import sys
  from pathlib import Path


  def read_column(path: Path, name: str) -> list[float]:
      """Return the numbers in a column, skipping empty cells."""
      with path.open(newline="", encoding="utf-8") as file:
          reader = csv.DictReader(file)
          if name not in (reader.fieldnames or []):
              raise KeyError(f"no column named {name!r}")
          return [float(row[name]) for row in reader if row[name].strip()]


  def describe(values):
      if not values:
          return {}
      return {
          "count": len(values),
          "mean": statistics.fmean(values),
          "median": statistics.median(values),
          "max": max(values),
      }


  def main(argv=None):
      args = sys.argv[1:] if argv is None else argv
      if len(args) != 2:
          print("usage: stats.py FILE COLUMN", file=sys.stderr)
          return 2
      for label, value in describe(read_column(Path(args[0]), args[1])).items():
          print(f"{label:>8}: {value:.2f}")
      return 0


  def test_empty_cells_are_skipped(tmp_path):
      path = tmp_path / "prices.csv"
      path.write_text("item,price\napple,1.5\npear,\nplum,2.5\n")
      assert describe(read_column(path, "price"))["mean"] == 2.0


  if __name__ == "__main__":
      sys.exit(main())
  ```
Explain the Apollo 13 accident.: |
  Apollo 13 was launched from Kennedy Space Center on April 11, 1970, and was meant to be the third mission to land on the Moon. It was commanded by Jim Lovell, with Jack Swigert and Fred Haise; Swigert had joined the crew only days earlier, replacing an astronaut who had been exposed to rubella.

  Almost 56 hours into the flight, a routine stir of an oxygen tank ignited damaged insulation on the wiring inside it. The resulting explosion emptied both tanks of the service module, which supplied the fuel cells as well as the air. With power failing, the crew shut down the command module and moved into the lunar module, which had been designed to support two men for two days and now had to sustain three for four. Controllers in Houston worked out a course that looped around the Moon, and improvised an adapter from plastic bags, cardboard and tape so that carbon dioxide could be removed from the cabin. The temperature fell to 3 °C (38 °F), and water was strictly rationed.

  The spacecraft splashed down safely in the South Pacific on April 17. A review board found that the tank's thermostatic switches had not been modified for the higher voltage used on the ground, and had welded shut during a test before the launch. The tanks were redesigned, and a third was added for later flights.
What's a good weeknight dinner with lentils? I'm cooking for four.: |
  Try this red lentil soup. It takes about 35 minutes and needs only one pot.

  ### Ingredients
  - 2 tbsp olive oil
  - 1 large onion, chopped
  - 2 carrots, diced
  - 3 cloves of garlic
  - 2 tsp ground cumin
  - 300 g (1½ cups) red lentils, rinsed
  - 1 can of chopped tomatoes
  - 1.2 litres of vegetable stock
  - Juice of half a lemon

  ### Method
  1. Heat the oil over medium heat and cook the onion and carrots for 6-7 minutes, until soft.
  2. Add the garlic and cumin, and stir for another minute.
  3. Pour in the lentils, tomatoes and stock. Bring to a boil, then simmer for 20 minutes.
  4. Blend about half of the soup, stir in the lemon juice, and season with salt and pepper.

  Serve it with warm bread and a spoonful of yogurt. Leftovers keep for three days in the fridge; the soup thickens as it stands, so just add a splash of water when you reheat it.
Describe the Gettysburg campaign's main battle.: |
  The Battle of Gettysburg was fought from July 1 to 3, 1863, in and around a small town in southern Pennsylvania, during the American Civil War. After his victory at Chancellorsville in May, General Robert E. Lee had led the Army of Northern Virginia across the Potomac, hoping to gather supplies and to weaken support for the war in the North. Major General George Meade, who had been given command of the Army of the Potomac just three days before, moved to intercept him.

  On the first day, a Union cavalry division delayed the Confederate advance until the I and XI Corps arrived, but both were outflanked in the afternoon and driven back through the streets to Cemetery Hill. By the next morning most of the infantry of both armies had reached the field, and the defenders held a line shaped like a fishhook. Longstreet's corps attacked the left flank at about 4 p.m., and heavy fighting followed at Little Round Top, the Wheatfield and the Peach Orchard. Reinforcements were rushed from one threatened point to another, and despite severe losses the position held.

  On July 3, after an artillery bombardment by some 150 guns, around 12,500 men advanced across three-quarters of a mile of open ground against the center. Only a few hundred reached the stone wall, and more than half of the attackers were killed, wounded or captured. Lee withdrew the following evening. Casualties on the two sides totaled between 46,000 and 51,000, the most of any battle of the war.
What is the television series The X-Files, and how was it received?: |
  The X-Files is an American science fiction drama series created by Chris Carter. It premiered on the Fox network on September 10, 1993, and originally ran for nine seasons and 202 episodes. The show centers on two FBI special agents, played by David Duchovny and Gillian Anderson, who investigate unsolved cases linked to the paranormal. One is a believer, convinced that his sister was abducted when they were children; the other is a medical doctor, who has been assigned to report on his work and looks for a rational explanation.

  Roughly a third of the episodes belong to a continuing story about a government conspiracy, while the rest are self-contained. The first five seasons were filmed in Vancouver, British Columbia, whose forests and overcast weather gave the series its characteristic look, before production moved to Los Angeles. Executives had wanted a more established actress for the female lead, but Carter refused to cast anyone else.

  The pilot was watched by 12 million viewers, and the audience grew steadily, peaking with an episode broadcast after the Super Bowl in January 1997. Critics praised the chemistry of the leads and the willingness of the writers to experiment with comedy, though many felt that the central plot eventually became too convoluted to follow. Ratings declined after Duchovny reduced his involvement in 2000. The series won sixteen Emmy Awards, led to two feature films, and was revived for two short seasons in 2016 and 2018.
What's the difference between a stock and a bond, and which is better for me?: |
  A **stock** is a small share of ownership in a company. If the business does well, the share may rise in value and pay dividends; if it does badly, you can lose most of what you put in.

  A **bond** is a loan that you make to a company or a government. You receive a fixed rate of interest, and get your money back on an agreed date, unless the borrower defaults.

  | | Stocks | Bonds |
  |---|---|---|
  | You are | An owner | A lender |
  | Long-term return | Usually higher | Usually lower |
  | Price swings | Large | Smaller |
  | Main risk | Falling profits | Inflation and rising rates |

  Which is better depends mostly on when you'll need the money. For a goal that is twenty years away, many people hold mainly stocks, through a low-cost index fund, because there is time to recover from a crash. For something you need in two or three years, short-term bonds or a savings account are safer.

  I don't know your circumstances, so I can't give you personal advice. However, it generally makes sense to pay off expensive debt and build an emergency fund before you invest at all.
Give me a description of Iceland's geography and economy.: |
  Iceland is an island country in the North Atlantic Ocean, just south of the Arctic Circle. With an area of 103,000 km2 (40,000 sq mi) and fewer than 400,000 inhabitants, it is the most sparsely populated country in Europe. Nearly two thirds of the population live in or around the capital, Reykjavík. The interior is an uninhabited plateau of sand and lava fields, and glaciers cover about 11% of the surface.

  The island lies on the Mid-Atlantic Ridge, and has some thirty active volcanic systems. The eruption of Laki in 1783 caused a famine that killed a fifth of the population, and in April 2010 ash from a much smaller eruption closed the airspace of northern Europe for six days. Owing to the Gulf Stream, the climate is milder than the latitude would suggest: the average January temperature on the south coast is close to 0 °C.

  Settlement by Norsemen began in about 874, and a general assembly, the Althing, was founded in 930. The country came under Norwegian and later Danish rule, and became a republic on 17 June 1944. For most of the 20th century the economy depended on fishing, which led to three disputes with the United Kingdom known as the Cod Wars. A rapid expansion of banking ended in October 2008, when all three major banks collapsed within a week. Recovery was driven largely by tourism. Almost all electricity is generated from hydroelectric and geothermal sources, and much of it is consumed by aluminium smelters.
Prove that the square root of two is irrational.: |
  We argue by contradiction. Suppose that $\sqrt{2} = p/q$, where $p$ and $q$ are positive integers with no common factor.

  Squaring both sides and multiplying by $q^2$ gives

  $$p^2 = 2q^2.$$

  So $p^2$ is even. The square of an odd number is odd, since $(2k+1)^2 = 4k^2 + 4k + 1$, and therefore $p$ itself must be even. Write $p = 2m$. Then

  $$4m^2 = 2q^2 \quad\Longrightarrow\quad q^2 = 2m^2,$$

  and by the same reasoning $q$ is even too. But then 2 divides both $p$ and $q$, which contradicts our assumption. Hence no such fraction exists.

  The same argument works for any prime in place of 2. More generally, the square root of a positive integer is either an integer or irrational. The result was known to the ancient Greeks, who stated it geometrically: the diagonal of a square has no common measure with its side. Fractions can still come very close, and 99/70 = 1.414285... is correct to four decimal places.
Outline the plot and publication history of Frankenstein.: |
  Frankenstein; or, The Modern Prometheus is a novel by the English author Mary Shelley. She began it in the summer of 1816, at the age of eighteen, while staying near Geneva, after Lord Byron had proposed that each of his guests write a ghost story. It was published anonymously in London on 1 January 1818, in three volumes and an edition of 500 copies.

  The story is framed by the letters of an Arctic explorer, who rescues an exhausted man from the ice. The stranger relates how, as a student, he discovered a way of giving life to dead matter, and then fled in horror from the being that he had made. Abandoned and attacked wherever he goes, the creature teaches himself to speak and read by secretly observing a family of cottagers. He demands a companion, and when his creator destroys the unfinished work, he takes revenge by killing those closest to him. The pursuit that follows ends with the death of the scientist aboard the ship.

  Early reviews were mixed. Walter Scott admired the author's "original genius", whereas the Quarterly Review dismissed the book as absurd and disgusting. It became widely known through a stage adaptation in 1823, and a heavily revised edition appeared in 1831. For much of the following century it was regarded as merely sensational, but since the 1970s it has attracted a great deal of scholarly attention, particularly from feminist critics, and it is often cited as the first work of science fiction.
Why does my Java program throw ConcurrentModificationException when I remove items in a for loop?: |
  Because the enhanced `for` loop uses an iterator behind the scenes, and the iterator notices when the list is changed by anything other than itself. This fails:

  ```java
  List<String> words = new ArrayList<>(List.of("one", "", "two", "", "three"));
  for (String word : words) {
      if (word.isEmpty()) {
          words.remove(word); // the next step of the loop throws
      }
  }
  ```

  The simplest fix is `words.removeIf(String::isEmpty);`. If you need to do more for each item, use the iterator directly:

  ```java
  public static int dropEmpty(List<String> words) {
      int removed = 0;
      Iterator<String> iterator = words.iterator();
      while (iterator.hasNext()) {
          if (iterator.next().isEmpty()) {
              iterator.remove();
              removed++;
          }
      }
      return removed;
  }
  ```

  Despite its name, the exception doesn't mean that several threads are involved. If they are, though, you'll need a lock or a class such as `CopyOnWriteArrayList`.
Tell me about the political career of Clement Attlee.: |
  Clement Richard Attlee (3 January 1883 – 8 October 1967) was a British politician who served as Prime Minister from 1945 to 1951, and led the Labour Party for twenty years. The son of a prosperous solicitor, he was educated at Haileybury and Oxford and was called to the bar in 1906. Voluntary work in the East End of London converted him to socialism. During the First World War he fought at Gallipoli, was badly wounded in Mesopotamia, and reached the rank of major.

  He was elected Member of Parliament for Limehouse in 1922, and held junior office in the first two Labour governments. As one of the few former ministers to keep his seat in the landslide defeat of 1931, he became deputy leader, and succeeded to the leadership four years later; most colleagues expected the arrangement to be temporary. In May 1940 he brought his party into Churchill's coalition, in which he was largely responsible for domestic affairs.

  At the general election of July 1945, Labour unexpectedly won 393 seats and a majority of 146. Although the country was close to bankruptcy, his government established the National Health Service, expanded social insurance, and nationalised about a fifth of the economy, including coal and the railways. Abroad, it granted independence to India and Pakistan and helped to found NATO. Its majority was cut to five in 1950, and it lost office the next year, despite receiving more votes than the Conservatives. He retired in 1955 and was created an earl.
Plan a cheap weekend in Lisbon for me.: |
  Here's a relaxed plan that should cost around €50 a day, not counting your room.

  **Saturday**
  - *Morning:* Walk up through Alfama to the viewpoints near the castle. Go early, before the crowds.
  - *Lunch:* Look for a small place with a "prato do dia", or dish of the day.
  - *Afternoon:* Wander down to the river, then take the ferry across for the best view of the city.
  - *Evening:* Watch the sunset from Graça with a drink from the kiosk.

  **Sunday**
  - *Morning:* Take the tram or train to Belém to see the monastery and the tower, and try a warm custard tart.
  - *Afternoon:* Visit the tile museum, or continue along the coast to the beach.

  Buy a rechargeable transport card at any metro station, since paying the driver costs much more. Bring comfortable shoes, too: the hills are steep and the pavements are slippery when wet. Prices and opening hours change, so please check them before you go. Are you travelling alone, or with children? I can adjust the plan either way.
What is the history of the London Underground?: |
  The London Underground has its origins in the Metropolitan Railway, which opened between Paddington and Farringdon on 10 January 1863 as the world's first underground passenger line. It was built by digging a trench along the street and roofing it over, and its gas-lit wooden carriages were hauled by steam locomotives. Some 38,000 people travelled on the first day. The rival District Railway followed in 1868, and after years of quarrelling the two companies completed the Circle in 1884.

  Deeper lines became possible with the development of the tunnelling shield and electric traction. The City and South London Railway opened in 1890, and three more "tubes" were finished in 1906 and 1907 with capital raised by the American financier Charles Yerkes. Few of them met their promoters' forecasts, and in 1933 the railways, trams and buses of the capital were merged under a single public board. The diagrammatic map designed by Harry Beck was first issued in the same year. Extensions into the countryside encouraged the rapid growth of suburbs, while during the Blitz the platforms sheltered as many as 177,000 people a night.

  Investment was limited after the war, and the Victoria line, opened in stages from 1968, was the first new route under the centre for sixty years. A fire at King's Cross in November 1987, in which 31 people died, led to a public inquiry and the replacement of wooden escalators. The network now has eleven lines, 272 stations and 250 miles (402 km) of route, less than half of which is actually below ground.
Write a Rust function that counts words, with a test.: |
  ```rust
  use std::collections::HashMap;

  /// The `limit` most frequent words, with the most frequent first.
  pub fn top_words(text: &str, limit: usize) -> Vec<(String, usize)> {
      let mut counts: HashMap<String, usize> = HashMap::new();
      for word in text.split(|c: char| !c.is_alphanumeric()) {
          if !word.is_empty() {
              *counts.entry(word.to_lowercase()).or_insert(0) += 1;
          }
      }
      let mut pairs: Vec<_> = counts.into_iter().collect();
      pairs.sort_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
      pairs.truncate(limit);
      pairs
  }

  #[cfg(test)]
  mod tests {
      use super::*;

      #[test]
      fn ignores_case_and_punctuation() {
          let top = top_words("The cat saw the dog. The dog ran!", 2);
          assert_eq!(top, vec![("the".to_string(), 3), ("dog".to_string(), 2)]);
      }
  }
  ```

  Ties are broken alphabetically, because the order of a `HashMap` is not the same from one run to the next.
What did the Australian Army do on the Kokoda Track?: |
  The Kokoda Track campaign was a series of battles fought between July and November 1942 in what was then the Australian Territory of Papua. After their attempt to take Port Moresby by sea had been turned back in the Coral Sea, Japanese forces landed near Gona and Buna on the north coast on 21 July, intending to advance overland across the Owen Stanley Range. The only route was a footpath, 96 kilometres (60 mi) long, which rose to more than 2,000 metres through dense rainforest.

  They were opposed at first by the Papuan Infantry Battalion and the 39th Battalion, a poorly equipped militia unit whose men had received little training. The defenders lost the airfield at Kokoda, and were reinforced in late August by the 21st Brigade, veterans of the Middle East. Outflanked at Isurava and again at Brigade Hill, the Australians conducted a fighting withdrawal to Imita Ridge, within 40 km of the port. Supplies had to be dropped from the air or brought forward by local carriers, who also evacuated the wounded.

  By then the Japanese were starving, and reverses on Guadalcanal led their headquarters to order a retreat. The 25th and 16th Brigades followed, meeting determined rearguards at Templeton's Crossing and Eora Creek, and reoccupied Kokoda on 2 November. About 625 Australians were killed and over 1,000 wounded, while more than 4,000 were incapacitated by disease. Several senior officers were relieved of their commands during the fighting, decisions that remain controversial.
Summarize this in two sentences, and say if the tone is positive or negative. "The headphones arrived quickly and sound great, but the left side stopped charging after two weeks and support never answered.": |
  **Summary:** The headphones were delivered quickly and have good sound. However, one side stopped charging after two weeks, and customer support did not respond.

  **Tone:** Mostly negative. The review starts with praise, but the word "but" shifts the emphasis to the two complaints, and both of them are serious.

  If you're the seller, a good reply would apologise, offer a replacement or a refund, and give a direct way to reach a real person. Let me know if you'd like me to draft one.
Who was the Egyptian god Osiris?: |
  Osiris was the ancient Egyptian god of the dead, of resurrection and of the fertility of the land. He was usually depicted as a mummified king with green or black skin, wearing a tall white crown flanked by two feathers and holding a crook and flail. The earliest secure evidence of his worship dates from the Fifth Dynasty, in the 25th century BC, although he may well be older. The meaning of his name is uncertain.

  No Egyptian source gives a continuous account of his myth, which has to be pieced together from hymns, funerary spells and temple reliefs; the fullest version was written by the Greek author Plutarch in the early second century AD. In it, Osiris is murdered by his brother Set, who seizes the throne and scatters the pieces of the body across the country. His wife Isis recovers them, and revives him for long enough to conceive a son, Horus, who eventually defeats the usurper. Each living pharaoh was identified with Horus, and his dead predecessor with Osiris.

  By the Middle Kingdom, the hope of sharing in the god's rebirth had spread to ordinary people. The deceased were believed to be judged before him, their hearts being weighed against the feather of truth. His chief cult centre was Abydos, where an annual procession drew pilgrims from all over Egypt, many of whom set up memorial stones along its route. Worship continued on the island of Philae until the temple was closed in the sixth century.
Describe the construction of the Sydney Opera House.: |
  The Sydney Opera House is a performing arts centre on Bennelong Point in Sydney Harbour, New South Wales. An international competition announced by the state government attracted 233 entries from 32 countries, and in January 1957 it was won by the Danish architect Jørn Utzon, whose submission consisted of little more than sketches. The cost was estimated at $7 million, and the opening was planned for 1963.

  Fearing that public opinion might turn against the scheme, the government insisted that work begin in March 1959, before the main structural problems had been solved. As a result, the columns of the podium later had to be demolished and rebuilt. The engineers tried at least twelve different geometries for the roof before it was decided that all of the shells could be cut from the surface of a single sphere, which allowed their ribs to be cast in common moulds. They are covered with just over a million white and cream tiles, manufactured in Sweden.

  After a change of government in 1965, the new minister for public works questioned the architect's designs and withheld his fees. Utzon resigned in February 1966 and left the country, never to return; the interiors were completed by a panel of local architects, to a substantially different brief. The building was formally opened by Queen Elizabeth II on 20 October 1973, ten years late and at a cost of $102 million, most of which was raised by a lottery. It now hosts more than 1,500 performances each year.
Hi! What can you do?: |
  Hello! I can help with lots of everyday tasks: answering questions, explaining things you're studying, drafting and editing text, translating, brainstorming ideas, and writing or debugging code.

  I do make mistakes sometimes, and I can't look anything up or see what's on your screen, so it's a good idea to double-check anything important. What would you like to start with?
Explain what plate tectonics is, and how the theory came to be accepted.: |
  Plate tectonics is the theory that the rigid outer shell of the Earth, the lithosphere, is broken into a number of plates that move slowly over the weaker mantle beneath. Their relative speed is typically between 1 and 10 cm a year. New crust forms at mid-ocean ridges, where plates separate, and is consumed at subduction zones, where one sinks beneath another; most earthquakes and volcanoes occur along these boundaries.

  The idea that continents move was put forward in 1912 by the German meteorologist Alfred Wegener, who pointed to the fit of the Atlantic coastlines and to identical fossils on either side. He could not suggest a plausible mechanism, however, and most geologists rejected his hypothesis. The decisive evidence came from surveys of the sea floor after the Second World War. In 1963 it was shown that stripes of alternating magnetism, arranged symmetrically about the ridges, could be explained if the rock recorded reversals of the Earth's field as it spread outward. Within five years the theory had been given a mathematical form, and by the early 1970s it was almost universally accepted. The motion can now be measured directly by satellite.
What do we know about the career of the baseball player Jackie Robinson?: |
  Jack Roosevelt Robinson (January 31, 1919 – October 24, 1972) was an American baseball player who became the first African American to play in the major leagues in the modern era. Born in Cairo, Georgia, and raised in Pasadena, California, he attended UCLA, where he was the first athlete to win varsity letters in four sports. He was drafted into the Army in 1942 and commissioned as a second lieutenant.

  After one season with the Kansas City Monarchs, he was signed by Branch Rickey, general manager of the Brooklyn Dodgers, and spent 1946 with their farm team in Montreal, leading the International League with a .349 batting average. He made his debut at first base on April 15, 1947. Despite abuse from opponents and spectators, and a petition from some of his own teammates, he finished the year with 175 hits, 125 runs and 29 stolen bases, and was named Rookie of the Year. Two seasons later he hit .342 with 124 runs batted in and won the Most Valuable Player Award.

  Over ten years he appeared in six World Series, including Brooklyn's only championship, in 1955. He was traded to the New York Giants after the following season, but chose to retire and become an executive with a coffee company. He was elected to the Hall of Fame in 1962, his first year of eligibility, and remained active in the civil rights movement until his death. In 1997 his number, 42, was retired by every team.
Write a short poem about the first snow.: |
  All night it fell without a sound
  On roof and rail and frozen ground,
  And when the morning came at last
  The street was white, the sky was vast.

  The fence has grown a softer edge,
  A sparrow shivers in the hedge,
  And one thin line of prints has shown
  Where someone's cat walked home alone.

  By noon the wheels will turn it grey,
  By dusk it may have slipped away;
  So leave your coffee, find your coat,
  And read the page the winter wrote.
What was the Meiji Restoration?: |
  The Meiji Restoration was the political revolution that ended the Tokugawa shogunate in Japan in 1868 and returned authority, at least in name, to the emperor. The shoguns had governed the country for more than 250 years, during most of which contact with foreigners was tightly restricted. Their prestige was badly damaged by the arrival of an American squadron in 1853, and by the unequal treaties that followed. Opposition was led by young samurai from the southwestern domains of Satsuma and Chōshū, which concluded a secret alliance in 1866.

  The last shogun resigned in November 1867, and his supporters were defeated in a civil war that lasted until June 1869. The court moved from Kyoto to Edo, which was renamed Tokyo. Although they had come to power with the slogan "expel the barbarians", the new leaders soon concluded that independence could be preserved only by adopting Western methods. The domains were replaced by prefectures in 1871, and conscription, compulsory schooling and a national land tax were introduced over the next two years. The loss of their stipends and privileges provoked several revolts among the samurai, the largest of which was crushed in 1877.

  The state built railways, shipyards and textile mills, many of which were later sold to private firms. A constitution modelled on that of Prussia was promulgated in 1889, though barely one percent of the population was entitled to vote. Victories over China in 1895 and Russia in 1905 established Japan as a great power.
Write a small HTML page with a form and some CSS.: |
  ```html
  <!DOCTYPE html>
  <html lang="en">
    <head>
      <meta charset="utf-8">
      <title>Newsletter</title>
      <style>
        body { font-family: sans-serif; max-width: 32rem; margin: 3rem auto; }
        label { display: block; margin-bottom: 0.5rem; }
        button { background: #1a73e8; color: #fff; border: 0; padding: 8px 16px; }
        button:hover { opacity: 0.9; }
      </style>
    </head>
    <body>
      <h1>Stay in touch</h1>
      <form action="/subscribe" method="post">
        <label for="email">Your email address</label>
        <input id="email" name="email" type="email" required>
        <button type="submit">Subscribe</button>
      </form>
    </body>
  </html>
  ```

  The browser checks the address before it sends the form, but you should always validate it again on the server.
Tell me about the dinosaur Stegosaurus.: |
  Stegosaurus is a genus of armoured, plant-eating dinosaur that lived in western North America during the Late Jurassic, between about 155 and 145 million years ago. The first remains were collected in Colorado and named by Othniel Charles Marsh in 1877. Marsh initially believed that the plates lay flat over the back like tiles, hence the name, which means "roof lizard". Of the many species that have been proposed, only three are generally considered valid.

  A large individual measured up to 7.5 m (25 ft) in length and weighed around 5 tonnes. The forelimbs were much shorter than the hind limbs, so that the small, narrow skull was carried close to the ground. Seventeen or more bony plates were arranged in two staggered rows along the spine, and the tail ended in two pairs of spikes. The function of the plates has been much debated. They were too thin to serve as armour, and although the grooves left by blood vessels suggest a role in regulating temperature, most researchers now think that they were used mainly for display. The spikes were almost certainly weapons: nearly a tenth of those examined in one study showed injuries, and a tail vertebra of the predator Allosaurus has been found with a matching puncture.
How was the Magna Carta agreed, and why does it matter?: |
  Magna Carta is a charter of rights to which King John of England put his seal at Runnymede, near Windsor, on 15 June 1215. John had lost Normandy to the French in 1204, and had spent the following decade raising heavy taxes in an attempt to recover it. When his allies were defeated at Bouvines, a group of barons from the north and east renounced their allegiance and occupied London. The Archbishop of Canterbury, Stephen Langton, acted as mediator.

  Most of the 63 clauses deal with specific grievances, such as inheritance payments, the royal forests and fish weirs on the Thames. A few are more general, notably the promise that no free man would be imprisoned except by the lawful judgement of his peers or by the law of the land. A council of twenty-five barons was empowered to seize the king's castles if he failed to comply. Neither side honoured the agreement, and it was annulled by Pope Innocent III within ten weeks, leading to civil war.

  After John's death in October 1216, the regents of his nine-year-old son reissued the document in a shortened form, and it was confirmed dozens of times by later monarchs. Its reputation was revived in the 17th century by opponents of the Stuart kings, and it influenced the framers of the American constitution. Four copies of the original survive: two in the British Library, and one each at the cathedrals of Lincoln and Salisbury.
Describe the life of the composer Johann Sebastian Bach.: |
  Johann Sebastian Bach was born in Eisenach in 1685, into a family that had supplied the towns of Thuringia with musicians for generations. Orphaned at the age of ten, he was brought up by his eldest brother, an organist, and completed his schooling at Lüneburg. He held his first posts at Arnstadt, where the authorities complained that his accompaniments confused the congregation, and at Mühlhausen. From 1708 he was employed by the court at Weimar, and wrote much of his organ music there; when he insisted on leaving, the duke had him detained for nearly a month.

  At Köthen, whose Calvinist ruler required little church music, he concentrated on instrumental works, including the Brandenburg Concertos and the first book of The Well-Tempered Clavier. In 1723 he was appointed Thomaskantor in Leipzig, after two other candidates had withdrawn. During his first years in office he composed a new cantata almost every week. A typical example opens with an elaborate chorus, continues with alternating recitatives and arias, and closes with a four-part chorale; it is scored for soloists, choir, two oboes, strings and basso continuo. His relations with the city council were frequently strained.

  He married twice and had twenty children, of whom ten survived to adulthood. He died on 28 July 1750, following two unsuccessful operations on his eyes. His style was by then considered old-fashioned, and little of his output had been printed. A performance of the St Matthew Passion under Mendelssohn in 1829 is usually credited with beginning its revival.
What is the Amazon River like?: |
  The Amazon is the largest river in the world by discharge, carrying on average about 209,000 cubic metres (7,400,000 cu ft) of water per second, or roughly a fifth of all the fresh water that enters the oceans. It rises in the Andes of southern Peru, less than 200 km from the Pacific, and flows eastward for at least 6,400 km (4,000 mi) to the Atlantic. Its drainage basin covers approximately 7 million square kilometres in nine countries and territories.

  Below Iquitos the gradient is very slight, and ocean-going ships can travel more than 3,000 km upstream. Near Manaus the muddy main stem is joined by the dark, acidic Rio Negro, and the two run side by side for several kilometres without mixing. In the wet season the level rises by as much as 9 m (30 ft), flooding the surrounding forest. More than 2,500 species of fish have been identified, along with river dolphins, manatees and giant otters.

  The first European to descend the river was Francisco de Orellana, in 1542. His chronicler reported large towns along the banks, an account that was long dismissed as exaggeration but has been supported by recent archaeology. The indigenous population fell catastrophically as a result of introduced diseases, and suffered again during the rubber boom of 1879–1912. Since the 1970s, road building and cattle ranching have led to the clearance of nearly a fifth of the rainforest.
Tell me about the Supermarine Spitfire.: |
  The Supermarine Spitfire is a British single-seat fighter aircraft that was used by the Royal Air Force and many other Allied air forces before, during and after the Second World War. It was designed by R. J. Mitchell around the Rolls-Royce Merlin engine, with a thin elliptical wing that housed eight .303 in (7.7 mm) machine guns. The prototype, K5054, first flew from Eastleigh on 5 March 1936, and the Air Ministry ordered 310 less than three months later. Mitchell died of cancer in 1937, and development continued under his chief draughtsman.

  The airframe proved difficult to mass-produce, and deliveries to No. 19 Squadron did not begin until August 1938. Although the Hurricane was more numerous during the Battle of Britain, and accounted for more enemy aircraft, Spitfire units suffered a lower rate of loss. Pilots praised its handling, but the narrow undercarriage caused frequent accidents on the ground, and its short range limited its value as an escort. The appearance of the Focke-Wulf Fw 190 in 1941 prompted the hurried introduction of the Mk IX, which had a two-stage supercharger.

  A total of 20,351 were built in 24 marks, over the course of which engine power doubled and maximum speed rose from 362 to 454 mph (583 to 731 km/h). The type also served in photo-reconnaissance, and a naval version was known as the Seafire. Around sixty remain airworthy.
What does a Go HTTP server with a health check look like?: |
  ```go
  package main

  import (
      "encoding/json"
      "log"
      "net/http"
      "time"
  )

  type status struct {
      OK     bool    `json:"ok"`
      Uptime float64 `json:"uptime_seconds"`
  }

  func main() {
      started := time.Now()
      mux := http.NewServeMux()
      mux.HandleFunc("/health", func(w http.ResponseWriter, r *http.Request) {
          w.Header().Set("Content-Type", "application/json")
          err := json.NewEncoder(w).Encode(status{true, time.Since(started).Seconds()})
          if err != nil {
              log.Printf("write failed: %v", err)
          }
      })
      server := &http.Server{Addr: ":8080", Handler: mux, ReadTimeout: 5 * time.Second}
      log.Fatal(server.ListenAndServe())
  }
  ```

  Start it with `go run .` and request `/health` on port 8080.
Explain the Supreme Court case Marbury v. Madison.: |
  Marbury v. Madison, 5 U.S. 137 (1803), is a decision of the Supreme Court of the United States that established the principle of judicial review. In the last days of his presidency, John Adams had appointed several dozen supporters as justices of the peace. The Senate confirmed them, but a few of the commissions had not been delivered when Thomas Jefferson took office, and the new Secretary of State, James Madison, was instructed to withhold them. One of the appointees, William Marbury, petitioned the Court for an order compelling delivery.

  Chief Justice John Marshall, writing for a unanimous bench, held that the plaintiff had a right to his commission, and that the law must afford him a remedy. However, he went on to find that the section of the Judiciary Act of 1789 under which the suit had been brought purported to enlarge the Court's original jurisdiction beyond the limits set by Article III of the Constitution. A statute that conflicted with the Constitution was void, and it was "emphatically the province and duty of the judicial department to say what the law is". The petition was therefore dismissed.

  Scholars have generally seen the ruling as a political masterstroke, since it asserted a sweeping power while giving the administration no order to defy. Others have noted that Marshall, who had himself been responsible for delivering the commissions, should probably have recused himself. The Court did not strike down another federal law until 1857.
I think you made a mistake. Isn't Sydney the capital of Australia?: |
  It's a very common assumption, but no: the capital of Australia is **Canberra**.

  Sydney is the oldest and best-known city, and it is the capital of the state of New South Wales. When the colonies federated in 1901, neither Sydney nor Melbourne would accept the other as the seat of government, so they agreed on a new city in between. Parliament met in Melbourne until Canberra was ready, in 1927.

  Several other countries have done something similar. The capital of Brazil is Brasília rather than Rio de Janeiro, that of Canada is Ottawa rather than Toronto, and that of Turkey is Ankara rather than Istanbul.
Describe the painting The Night Watch.: |
  The Night Watch is an oil painting on canvas by the Dutch artist Rembrandt van Rijn, completed in 1642 and now in the Rijksmuseum, Amsterdam. It measures 363 by 437 centimetres, and shows a company of the city's civic guard preparing to march. The work was commissioned for the banqueting hall of the musketeers, and each of the eighteen members portrayed paid a share of the fee according to his prominence.

  Group portraits of this kind normally arranged their sitters in orderly rows. Rembrandt instead depicted them in motion, loading weapons, beating a drum and raising the standard, and used strong contrasts of light and shadow to direct attention to the captain and his lieutenant in the centre. Behind them a girl in a golden dress, who has been interpreted as a kind of mascot, carries a dead chicken at her belt. The popular title dates from the late 18th century, by which time layers of darkened varnish had given the mistaken impression that the scene takes place at night.

  When the picture was moved to the town hall in 1715, strips were cut from all four sides so that it would fit between two doors; its original appearance is known from a small contemporary copy. It was rolled up and hidden during the Second World War, and has been attacked by visitors on three occasions. There is no evidence for the often repeated story that the sitters disliked it and that it ruined the painter's career.
What is known about malaria and its history?: |
  Malaria is an infectious disease caused by single-celled parasites of the genus Plasmodium, which are transmitted by the bite of female Anopheles mosquitoes. Symptoms usually begin ten to fifteen days after infection, and include fever, chills, headache and vomiting. The parasites first multiply in the liver and then invade red blood cells, which burst in synchronized waves. Of the five species that regularly infect humans, P. falciparum is responsible for the great majority of deaths, most of them among young children in sub-Saharan Africa.

  The disease was described by ancient Greek and Chinese physicians, and was long attributed to the bad air of marshes. The bark of the cinchona tree was brought to Europe from Peru in the 17th century, and its active ingredient, quinine, was isolated in 1820. Alphonse Laveran, a French army doctor working in Algeria, observed the parasite in 1880, and Ronald Ross demonstrated the role of the mosquito in India seventeen years later.

  A global eradication campaign launched in 1955 succeeded in Europe and North America, but was abandoned elsewhere as resistance to both insecticides and drugs emerged. Mortality fell substantially between 2000 and 2015, owing largely to treated bed nets and to combination therapies based on artemisinin. The World Health Organization nevertheless estimated that there were 249 million cases and 608,000 deaths in 2022. Several inherited blood disorders, such as sickle cell trait, persist because they offer partial protection.
Give me a short history of the city of Timbuktu.: |
  Timbuktu is a city in Mali, situated on the southern edge of the Sahara about 20 km (12 mi) north of the Niger River. It began as a seasonal camp of Tuareg herders, and became a permanent settlement early in the 12th century. Its position at the meeting point of the desert caravans and the river trade made it a market for salt, gold, ivory and slaves, and it was annexed by the Mali Empire in the reign of Mansa Musa, who ordered the construction of its principal mosque on his return from Mecca in 1325.

  The town reached the height of its prosperity under the Songhai Empire, which captured it in 1468. Scholars from across the Islamic world taught law, grammar and astronomy in their own homes, and books were said to fetch higher prices than any other merchandise. A Moroccan army equipped with firearms occupied it in 1591, and deported many of the leading families. Thereafter it declined, as commerce shifted to the Atlantic coast.

  In Europe, meanwhile, it had acquired a reputation for fabulous wealth, and the Geographical Society of Paris offered a prize of 10,000 francs to the first traveller who returned with a description. René Caillié, who claimed it in 1828, reported that he had found only "a mass of ill-looking houses, built of earth". France took control in 1893, and held it until independence in 1960. At the 2009 census the population was 54,453.
How do I get better at running? I can only do about ten minutes now.: |
  Ten minutes is a great starting point! The most important thing is to slow down: you should be able to speak in full sentences while you run. Most beginners go too fast, get out of breath, and conclude that they're unfit.

  Try three sessions a week, with a rest day in between:

  - **Weeks 1-2:** Run for 5 minutes, walk for 2, and repeat three times.
  - **Weeks 3-4:** Run for 8 minutes, walk for 2, and repeat three times.
  - **Weeks 5-6:** Run for 12 minutes, walk for 1, and repeat twice.
  - **Weeks 7-8:** Run for 25 to 30 minutes without stopping.

  If a week feels too hard, just repeat it. Tired legs are normal, but a sharp pain, or one that changes the way you move, is a reason to stop and rest. And if you have a heart condition or ever feel chest pain or dizziness, please talk to a doctor first.
Tell me about the song Respect.: |
  "Respect" is a song written and first recorded by the American soul singer Otis Redding in 1965. It became far better known two years later in a version by Aretha Franklin, who had recently left Columbia Records for Atlantic after six years of modest sales. She had been performing it on stage for some time, and recorded it in New York on February 14, 1967, accompanying herself on piano, with her sisters providing the backing vocals.

  Whereas the original is the plea of a man returning home from work, Franklin's rearrangement turns it into a confident demand. She added a bridge with a tenor saxophone solo, as well as the passage in which the title is spelled out. The track is set in the key of C major, at a moderate tempo of about 115 beats per minute, and lasts for just under two and a half minutes.

  Released as a single in April, it topped the pop chart for two weeks and the R&B chart for eight, and peaked at number ten in the United Kingdom. It earned the singer her first two Grammy Awards, and was quickly adopted as an anthem by both the civil rights and the women's movements. Redding, who was killed in a plane crash that December, joked that the song had been taken away from him. In 2002 the Library of Congress added the recording to its national registry, and Rolling Stone later placed it first on a list of the 500 greatest songs.
What happened at the eruption of Mount St. Helens?: |
  Mount St. Helens, a stratovolcano in the Cascade Range of southwestern Washington, had been dormant since the 1850s when a series of small earthquakes began in March 1980. Over the next two months, rising magma pushed the north flank outward at a rate of about 5 feet (1.5 m) per day. The authorities closed the surrounding area, in the face of considerable pressure from property owners and logging companies.

  At 8:32 a.m. on Sunday, May 18, an earthquake of magnitude 5.1 caused the weakened slope to give way in the largest landslide in recorded history. The sudden release of pressure produced a lateral blast that flattened 230 square miles (600 km2) of forest within minutes. A column of ash rose to 80,000 feet, and was deposited across eleven states, while melting glaciers sent mudflows down the Toutle River, destroying 200 homes and 47 bridges. Fifty-seven people were killed, among them a volcanologist who was manning an observation post six miles away. The height of the summit was reduced from 9,677 to 8,363 feet.

  In 1982 Congress set aside 110,000 acres as a national monument, in which the landscape has been left to recover naturally. Ecologists were surprised by the speed with which plants and animals returned. A new lava dome grew in the crater between 2004 and 2008.
Write a Python decorator that logs how long a function takes, and an exception hierarchy for a small library.: |
  ```python
  import functools
  import logging
  import time

  __all__ = ["timed", "StoreError", "NotFoundError"]

  logger = logging.getLogger(__name__)


  class StoreError(Exception):
      """Base class of all errors that this package raises."""


  class NotFoundError(StoreError, LookupError):
      def __init__(self, key, *, table=None):
          super().__init__(key)
          self.key = key
          self.table = table

      def __str__(self):
          if self.table is None:
              return 'no entry for %r' % (self.key,)
          return 'no entry for %r in %s' % (self.key, self.table)


  def timed(func=None, *, level=logging.DEBUG):
      """Log the duration of each call.

      Arguments:
          func -- the function, if the decorator is used without parentheses
          level -- the logging level (default: DEBUG)
      """
      if func is None:
          return functools.partial(timed, level=level)

      @functools.wraps(func)
      def wrapper(*args, **kwargs):
          start = time.perf_counter()
          try:
              return func(*args, **kwargs)
          finally:
              # This runs even if the call raises.
              logger.log(level, '%s took %.3f s', func.__name__, time.perf_counter() - start)

      return wrapper
  ```
Who was Ashoka?: |
  Ashoka was the third ruler of the Maurya dynasty, and governed most of the Indian subcontinent from about 268 to 232 BCE, from his capital at Pataliputra (modern Patna). He is known from two very different kinds of source: Buddhist legends, which were written down centuries after his death and often contradict one another, and more than thirty of his own edicts, inscribed on rocks and polished sandstone pillars. The script had been forgotten until it was deciphered by James Prinsep in 1837.

  In the eighth year of his reign he conquered Kalinga, on the east coast. One inscription states that 100,000 people were killed and 150,000 deported, and expresses the king's remorse in terms that have few parallels among ancient monarchs. He afterwards devoted himself to promoting dhamma, a code of conduct that stressed respect for parents, tolerance between sects and kindness to animals. He had wells dug and shade trees planted along the roads, and sent envoys as far as Egypt and Macedonia. According to the chronicles of Sri Lanka, his son and daughter introduced Buddhism to the island.

  The empire disintegrated within fifty years of his death. Some historians have blamed his pacifism, while others point out that he neither disbanded the army nor abolished the death penalty. The lion capital of his pillar at Sarnath was adopted as the emblem of India in 1950.
How does a transistor work, and who invented it?: |
  A transistor is a semiconductor device in which a small voltage or current at one terminal controls a much larger current between two others, so that it can serve either as an amplifier or as a switch. The first working example was demonstrated at Bell Laboratories in New Jersey in December 1947 by John Bardeen and Walter Brattain, who pressed two gold contacts against a crystal of germanium. Their supervisor, William Shockley, devised the more robust junction type a month later, and the three shared the Nobel Prize in Physics in 1956.

  Nearly all modern devices are of the field-effect kind, first built in 1959. A metal gate is separated from the underlying silicon by a very thin layer of oxide; when it is charged, it attracts carriers to the surface, and these form a conducting channel between the source and the drain. Because the gate draws almost no current, and because the whole structure can be printed by photolithography, enormous numbers can be placed on a single chip. The Intel 4004 of 1971 contained about 2,300, whereas a current processor may have tens of billions.
