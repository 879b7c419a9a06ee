# The internal documents of an invented maker of electric bicycles, and queries about them.
# Model-labelled: a language model wrote the passages, the queries and the labels, before any search
# was run. Passages come in groups of five near misses. Each query has one right passage.
passages:
  returns-1: Unused bicycles may be returned within 30 days of delivery for a full refund. The customer keeps the original carton, and we arrange the collection.
  returns-2: Helmets and clothing may be returned within 14 days if the tags are attached. A helmet that has been worn outdoors cannot be taken back.
  returns-3: Refunds are issued to the original payment method five working days after the warehouse has inspected the returned goods.
  returns-4: Frames painted in a custom colour are made to order and are excluded from the return policy, unless they arrive defective.
  returns-5: Dealers who return surplus stock pay a restocking fee of 12 percent and must quote the authorisation form RMA-220.
  warranty-1: The frame is guaranteed for ten years against cracks and failed welds. The warranty belongs to the first owner and ends when the bicycle is sold.
  warranty-2: Batteries are guaranteed for two years or 700 charge cycles. We replace a pack whose capacity falls below 70 percent in that period.
  warranty-3: The motor is guaranteed for three years. Fitting a tuning chip or otherwise lifting the speed limit voids this warranty.
  warranty-4: Tyres, chains, brake pads and grips are wear parts. No warranty covers them once the bicycle has been ridden.
  warranty-5: Dealers claim labour costs for warranty repairs on form RMA-202, within 60 days, at a fixed rate of 55 euros an hour.
  shipping-1: Standard delivery within the mainland takes three to five working days and is free for orders above 100 euros.
  shipping-2: Express delivery arrives on the next working day if the order is placed before 13:00. It costs 39 euros for a bicycle.
  shipping-3: Deliveries to islands go by ferry, take up to twelve days and carry a surcharge of 45 euros.
  shipping-4: Loose lithium batteries are dangerous goods under UN3480. They travel by road only and must never be sent by air.
  shipping-5: If the carton is crushed or torn on arrival, the recipient should photograph it and note the damage on the driver's receipt before signing.
  battery-1: For storage over winter, charge the battery to about 60 percent and keep it in a dry room between 10 and 20 degrees.
  battery-2: A full charge takes four and a half hours with the standard charger CH-2A, and two hours with the fast charger.
  battery-3: Below freezing the battery delivers up to a third less range. A neoprene sleeve helps, and the capacity returns in warm weather.
  battery-4: A swollen, hissing or smoking battery can ignite. Carry it outdoors if that is safe, keep people away and call the fire brigade.
  battery-5: Spent batteries must not go into household waste. Every dealer accepts them free of charge for recycling.
  display-1: Error E-410 means that the speed sensor sends no signal. Align the spoke magnet with the mark on the chainstay.
  display-2: Error E-401 means that the motor has overheated. Assistance is reduced until it has cooled for about twenty minutes.
  display-3: Error E-140 means that the display cannot talk to the controller. Reseat the green connector under the stem.
  display-4: Error E-414 means that the torque sensor was loaded during start-up. Take your feet off the pedals and switch on again.
  display-5: Error E-104 means that the lighting circuit has a short. Inspect the rear light cable where it enters the mudguard.
  brakes-1: Replace brake pads when the lining is thinner than one millimetre. The resin pad for city models is part BP-7731.
  brakes-2: Squealing discs are usually contaminated with oil. Clean the rotor with isopropyl alcohol and sand the pads lightly.
  brakes-3: A spongy lever indicates air in the hydraulic line. Bleed the system with mineral oil, and never with DOT fluid.
  brakes-4: Cargo models need the sintered brake pad BP-7713, which withstands more heat on long descents.
  brakes-5: New pads must be bedded in with twenty firm stops from moderate speed before they reach their full power.
  drive-1: Lubricate the chain every 300 kilometres and after each ride in the rain. Wipe off any excess.
  drive-2: The carbon belt needs no lubricant. Its tension should be 45 to 60 hertz, measured by plucking it beside the app's microphone.
  drive-3: If the chain skips under load, the cassette is probably worn. Replace both together, since a new chain slips on old sprockets.
  drive-4: The hub gear needs an oil change every 5,000 kilometres, with service kit SK-0950.
  drive-5: After a fall on the right side, check the derailleur hanger. A bent one is replaced with part DH-0590, and never straightened.
  tyres-1: Inflate city tyres to between 3.5 and 4.5 bar. Heavier riders should use the upper end of that range.
  tyres-2: To mend a puncture, lever off one side of the tyre, pull out the inner tube, roughen the spot and press on a patch.
  tyres-3: Studded tyres give grip on ice and packed snow. Run them in on asphalt for 40 kilometres first.
  tyres-4: Tubeless tyres need 60 millilitres of fresh sealant every six months, because it dries out.
  tyres-5: A wheel that wobbles sideways needs truing. Loose spokes on the motor wheel should be tightened by a workshop.
  models-1: The Wren C3 is a city bicycle with a low step-through frame, a 400 Wh battery and a weight of 22 kilograms.
  models-2: The Wren C5 is a city bicycle with a belt drive, a 540 Wh battery and a weight of 24 kilograms.
  models-3: The Heron L2 is a long cargo bicycle. Its front box seats two children and carries up to 80 kilograms.
  models-4: The Finch F1 folds in fifteen seconds to the size of a suitcase, and counts as hand luggage on trains.
  models-5: The Kestrel S45 assists up to 45 km/h. By law it is a moped, so it needs a number plate, insurance and a driving licence.
  app-1: To pair the app with the bicycle, hold the plus button for five seconds until the Bluetooth symbol flashes.
  app-2: Theft tracking reports the bicycle's position every minute once it is marked as stolen, and we share that with the police.
  app-3: Ride history can be exported from the app as GPX files, one for each trip, under Profile and then Data.
  app-4: A forgotten password is reset through a link sent by email. The link expires after 30 minutes.
  app-5: Deleting the account erases all rides and personal details after 14 days. Invoices are kept as tax law requires.
  firmware-1: Firmware 4.2.1 fixes a fault that drained the battery while the bicycle was parked.
  firmware-2: Firmware 4.1.2 adds walk assistance, which pushes the bicycle along at 6 km/h beside you.
  firmware-3: Firmware 4.2.0 was withdrawn, because it reset the odometer on some displays.
  firmware-4: Firmware 3.9.7 is the last release for controllers made before 2021, which have too little memory for later ones.
  firmware-5: If a firmware update is interrupted, the controller starts from its previous image. Simply begin the update again.
  payment-1: Customers can spread the price over 12 or 24 monthly instalments without interest, subject to a credit check.
  payment-2: We accept Visa, Mastercard and bank transfer. Cash is accepted only in the showroom, up to 1,000 euros.
  payment-3: Through salary sacrifice leasing, the employer rents the bicycle for 36 months and deducts the rate from gross pay.
  payment-4: Gift vouchers are valid for three years, may be used in parts, and cannot be exchanged for cash.
  payment-5: Students and apprentices receive eight percent off with the code LEARN8 and proof of enrolment.
  leave-1: Full-time employees have 28 days of annual leave. Up to five unused days may be carried over until the end of March.
  leave-2: Employees who are ill must tell their manager before 9:00. A medical certificate is required from the third day.
  leave-3: Parental leave is 20 weeks on full pay for either parent, to be taken within two years of a birth or adoption.
  leave-4: Bereavement leave of five paid days is granted on the death of a partner, child, parent or sibling.
  leave-5: After six years of service, employees may apply on form HR-31 for an unpaid sabbatical of up to six months.
  expenses-1: Hotel stays are reimbursed up to 130 euros a night, or 180 euros in capital cities.
  expenses-2: Business use of a private car is reimbursed at 30 cents a kilometre. Parking is paid in addition, but fines are not.
  expenses-3: The daily meal allowance on business trips is 32 euros. Alcohol is not reimbursed.
  expenses-4: Journeys of under six hours are made by rail. Flights need a director's approval and are booked in economy class.
  expenses-5: Submit expense claims on form FIN-13 with all receipts by the tenth of the following month.
  work-1: Office staff may work remotely on up to three days a week. Tuesday is the common day on site.
  work-2: Working from another country is limited to 20 days a year for tax reasons, and needs form HR-13.
  work-3: Core hours are 10:00 to 15:00. Outside them, employees choose when to start and finish.
  work-4: Overtime is compensated with time off. Only hours on Sundays and public holidays are paid out, at 150 percent.
  work-5: The company contributes 400 euros every four years towards a desk, chair or monitor for the home office.
  pay-1: Salaries are transferred on the 25th of each month, or on the Friday before if that falls on a weekend.
  pay-2: The annual bonus is up to ten percent of salary, depends on operating profit, and is paid in April.
  pay-3: The company matches pension contributions up to five percent of gross salary.
  pay-4: An employee who refers a successful candidate receives 1,500 euros when the new hire's probation ends.
  pay-5: Each employee has a training budget of 1,200 euros a year for courses, books and conferences.
  employment-1: Probation lasts six months, during which either side may end the contract with two weeks' notice.
  employment-2: Resignations must be in writing. After probation, the notice period is three months to the end of a month.
  employment-3: On their first day, new employees collect a laptop and badge at reception and meet their assigned buddy.
  employment-4: Performance reviews take place in May and November. Promotions are decided only in the November round.
  employment-5: Harassment or bullying can be reported in confidence to the ombudsperson, who is independent of management.
  security-1: Passwords must have at least 14 characters and be stored in the company's password manager. They do not expire.
  security-2: Report suspicious emails with the phishing button. Do not open their attachments or follow their links.
  security-3: A lost or stolen laptop must be reported to the service desk within two hours, so that it can be wiped remotely.
  security-4: Administrators sign in with a hardware key as their second factor. Codes by text message are not permitted.
  security-5: USB sticks are blocked on all company computers under policy SEC-08. Use the file transfer portal instead.
  network-1: Visitors use the wireless network Guest, with a voucher from reception that is valid for one day.
  network-2: The VPN gateway vpn-ams-02 serves staff in sales and support. It disconnects after ten hours.
  network-3: The VPN gateway vpn-ams-01 serves engineering, and is the only route to the test benches.
  network-4: Print jobs are held until you touch your badge to any printer. Uncollected jobs are deleted at midnight.
  network-5: Mailboxes hold 50 gigabytes. Attachments above 25 megabytes are rejected and should be shared as links.
  incidents-1: Incident INC-2291 took the web shop offline for three hours, because a TLS certificate had expired.
  incidents-2: In incident INC-2219, a retry loop in the payment service charged 140 customers twice.
  incidents-3: In incident INC-2912, a full disk on the database server stopped orders from reaching the warehouse.
  incidents-4: Incident INC-1229 sent the newsletter with every recipient's address visible, and was reported to the regulator.
  incidents-5: In incident INC-2192, a wrong exchange rate priced bicycles at a tenth of their value in Sweden for an hour.
  config-1: The variable ORDER_RETRY_LIMIT sets how often a failed order is sent again to the warehouse. The default is 5.
  config-2: The variable ORDER_RETRY_DELAY sets the seconds between two attempts to send an order. The default is 30.
  config-3: The variable CART_TTL_HOURS sets how long an abandoned basket keeps its items reserved. The default is 2.
  config-4: The variable STOCK_SYNC_INTERVAL sets the minutes between inventory updates from the warehouse. The default is 15.
  config-5: The variable PAYMENT_RETRY_LIMIT sets how often a declined card is tried again. The default is 0.
  operations-1: Databases are backed up every night, and the backups are kept for 35 days in a second region.
  operations-2: Releases go to production from Monday to Thursday. Nothing is deployed on Fridays or in the last week of November.
  operations-3: To roll back a bad release, run the deploy pipeline with the previous tag. Database migrations are not reverted.
  operations-4: The on-call engineer must acknowledge a page within 15 minutes. Otherwise it escalates to the team lead.
  operations-5: Every change needs the approval of one reviewer, and of two if it touches payment code.
  api-1: The dealer API allows 600 requests a minute for each key. Beyond that it answers with status 429.
  api-2: The dealer API answers with status 409 when an order with the same reference already exists.
  api-3: The endpoint /v2/stock/levels returns the available quantity of each article, in pages of 200.
  api-4: The endpoint /v2/stock/forecast returns the expected arrival dates of articles that are sold out.
  api-5: Webhooks are signed with HMAC in the header X-Shop-Signature. Reject any whose timestamp is over five minutes old.
  safety-1: Safety shoes and eye protection are compulsory on the assembly floor, for visitors too.
  safety-2: When the fire alarm sounds, leave by the nearest exit and gather in the north car park. Do not use the lifts.
  safety-3: Only certified operators may drive forklifts. The certificate is renewed every year.
  safety-4: Every injury, however small, is entered in the accident book. First aid kits hang beside each stairwell.
  safety-5: Loads above 23 kilograms must be lifted by two people or with a hoist, to prevent back injuries.
  assembly-1: Tighten the stem bolts crosswise to 6 newton metres, as work instruction WI-305 shows.
  assembly-2: Tighten the crank bolts to 48 newton metres with thread locker, as work instruction WI-350 shows.
  assembly-3: The left pedal has a reverse thread and is tightened anticlockwise. Grease both threads first.
  assembly-4: Carbon seat posts are fitted with friction paste and never with grease. The clamp takes 5 newton metres.
  assembly-5: Each finished bicycle runs for two minutes on the roller bench, where brakes, lights and motor cut-off are tested.
  recalls-1: Recall RC-23-04 concerns forks of batch 8841, whose steerer tube may crack. Owners must stop riding at once.
  recalls-2: Recall RC-24-03 concerns chargers of batch 8814, whose casing may open and expose live contacts.
  recalls-3: Recall RC-24-07 concerns child seat buckles that a toddler can undo. We post a new harness.
  recalls-4: Owners can check whether a recall affects them by entering the frame number, stamped under the bottom bracket, on our website.
  recalls-5: During a recall repair that takes over three days, the dealer lends the customer a bicycle at our expense.
  purchasing-1: Purchases above 5,000 euros need three competing quotes and the signature of a department head.
  purchasing-2: Suppliers' invoices are paid after 45 days, or within ten days if they grant a discount of two percent.
  purchasing-3: Employees may not accept gifts from suppliers that are worth more than 40 euros. Invitations to events count too.
  purchasing-4: New suppliers are audited for child labour, working hours and environmental permits before the first order.
  purchasing-5: Order PO-77120 covers 9,000 battery cells from the plant in Poznan, with delivery in quarterly lots.
  warehouse-1: Stock is counted in full in the first week of January. No goods leave the warehouse on those days.
  warehouse-2: Lorries are unloaded at docks 3 and 4 between 6:00 and 14:00, in slots booked a day ahead.
  warehouse-3: Batteries are stored in the fireproof bay B-17, at no more than 30 percent charge.
  warehouse-4: Goods that fail the incoming inspection get a red tag and wait in the quarantine bay B-71.
  warehouse-5: Order PO-77210 covers 4,000 shipping cartons of recycled board, which are called off weekly.
  support-1: The telephone hotline is staffed from 8:00 to 18:00 on weekdays and until 13:00 on Saturdays.
  support-2: Emails from customers must receive a first reply within one working day, and chats within two minutes.
  support-3: Support agents may grant goodwill credit of up to 75 euros without asking a supervisor.
  support-4: Agents may end a call after one warning if the caller is abusive or threatening.
  support-5: Before discussing an order, verify the caller's identity with the order number and postcode.
  office-1: The canteen serves lunch from 11:30 to 14:00, always with one vegan dish. Allergens are listed at the counter.
  office-2: Dogs are welcome on the second floor if all colleagues in the room agree. They may not enter the factory.
  office-3: Parking spaces are allotted by lottery each quarter. Six have charging points for electric cars.
  office-4: Showers and lockers for those who cycle to work are in the basement. Towels are provided.
  office-5: Meeting rooms are booked in the calendar, and are released if nobody checks in within ten minutes.
# For each kind, a query and its passage.
queries:
  keyword:  # some words of the passage, as one types them into a search box
    restocking fee dealers: returns-5
    custom colour return: returns-4
    battery warranty charge cycles: warranty-2
    tuning chip warranty: warranty-3
    express delivery cost: shipping-2
    island surcharge: shipping-3
    battery storage winter: battery-1
    battery recycling: battery-5
    motor overheated: display-2
    bleed hydraulic brakes: brakes-3
    belt tension: drive-2
    tubeless sealant: tyres-4
    cargo bicycle children: models-3
    pair app Bluetooth: app-1
    export ride history: app-3
    firmware update interrupted: firmware-5
    gift voucher validity: payment-4
    annual leave carry over: leave-1
    hotel reimbursement: expenses-1
    overtime Sundays: work-4
    pension contributions: pay-3
    notice period after probation: employment-2
    stolen laptop: security-3
    guest wireless: network-1
    expired certificate web shop: incidents-1
    database backups: operations-1
    roll back release: operations-3
    API requests per minute: api-1
    forklift certificate: safety-3
    crank bolts torque: assembly-2
    fork recall: recalls-1
    gifts from suppliers: purchasing-3
    unloading docks: warehouse-2
    goodwill credit: support-3
    canteen vegan: office-1
    meeting room booking: office-5
  paraphrase:  # a question in other words than the passage's
    How long until I get my money back?: returns-3
    Is a second-hand buyer still covered if the chassis breaks?: warranty-1
    The box showed up smashed. What should I do?: shipping-5
    Why can't I ride as far when it's cold?: battery-3
    My power pack is bulging and giving off fumes: battery-4
    There is a high-pitched noise whenever I slow down: brakes-2
    How do I fix a flat?: tyres-2
    How much air should I pump in?: tyres-1
    Which bike collapses small enough to take on public transport?: models-4
    Somebody took my bike. Can you locate it?: app-2
    I can't remember my login: app-4
    Can I pay it off bit by bit?: payment-1
    Is it cheaper for people at university?: payment-5
    I woke up with the flu. Do I need a doctor's note?: leave-2
    How much time off do I get when my baby arrives?: leave-3
    My mother passed away and I need to attend the funeral: leave-4
    What can I spend on food while travelling for the job?: expenses-3
    May I do my job from Spain for a while?: work-2
    When do we get our wages?: pay-1
    Is there a reward for bringing a friend into the firm?: pay-4
    I want to quit. How far ahead must I say so?: employment-2
    A coworker keeps humiliating me. Who can I talk to?: employment-5
    I got a message that looks like a scam: security-2
    When were buyers billed double?: incidents-2
    How do I undo a broken deployment?: operations-3
    Where do we go if the building is burning?: safety-2
    I cut my finger. Where are the bandages?: safety-4
    Do I get a replacement to ride while mine is being fixed?: recalls-5
    A vendor offered me football tickets. May I take them?: purchasing-3
    When is the yearly inventory?: warehouse-1
    Can I hang up on someone who is swearing at me?: support-4
    May I bring my puppy along?: office-2
    Where can I wash after my commute?: office-4
    What do I do with a dead power pack?: battery-5
    What stops me from sliding on frozen roads?: tyres-3
    Will the firm pay for me to learn something new?: pay-5
  identifier:  # a code, alone or in a question
    RMA-220: returns-5
    What is form RMA-202 for?: warranty-5
    UN3480: shipping-4
    CH-2A: battery-2
    E-410: display-1
    My display shows E-140: display-3
    error E-414: display-4
    What does E-104 mean?: display-5
    BP-7731: brakes-1
    Which bikes take BP-7713?: brakes-4
    SK-0950: drive-4
    DH-0590: drive-5
    Wren C5: models-2
    S45: models-5
    What changed in 4.2.1?: firmware-1
    firmware 4.1.2: firmware-2
    LEARN8: payment-5
    HR-31: leave-5
    When do I need HR-13?: work-2
    FIN-13: expenses-5
    SEC-08: security-5
    vpn-ams-01: network-3
    INC-2219: incidents-2
    What caused INC-2912?: incidents-3
    INC-2192: incidents-5
    ORDER_RETRY_DELAY: config-2
    default of PAYMENT_RETRY_LIMIT: config-5
    status 409: api-2
    /v2/stock/forecast: api-4
    X-Shop-Signature: api-5
    WI-305: assembly-1
    RC-24-03: recalls-2
    batch 8841: recalls-1
    PO-77120: purchasing-5
    What is kept in B-71?: warehouse-4
    Who ordered PO-77210?: warehouse-5
