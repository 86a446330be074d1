//! The heads of the lines, served by priority, then fair share, then age.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, VecDeque},
};

use berth_protocol::time::Timestamp;

use crate::{
    accounts::{Accounts, Owner},
    holds::Holders,
    queue::{Gate, Place, Queue, Ticket},
};

#[derive(Clone, Copy)]
pub struct Turn {
    pub ticket: Ticket,
    pub line: u64,
    /// Of a line that is asleep.
    pub gate: Option<Gate>,
    seniority: u64,
}

impl Turn {
    fn place(&self, standing: (u64, u64)) -> Place {
        (self.ticket.priority, self.seniority, standing, self.ticket)
    }
}

struct Heads {
    owner: Owner,
    /// In order.
    turns: VecDeque<Turn>,
    /// Worked out when first needed.
    standing: Option<(u64, u64)>,
}

pub struct Turns {
    pub holders: Holders,
    owners: Vec<Heads>,
    numbers: BTreeMap<Owner, usize>,
    /// The first turn of each owner, unless it has to be made again.
    firsts: Option<BinaryHeap<Reverse<(Place, usize)>>>,
}

impl Turns {
    /// With the lines that are asleep.
    pub fn new(holders: Holders, queue: &Queue) -> Self {
        let mut turns = Self { holders, owners: Vec::new(), numbers: BTreeMap::new(), firsts: None };
        for (owner, sleepers) in &queue.sleepers {
            let turn = |(ticket, (line, gate)): (&Ticket, &(u64, Gate))| Turn {
                ticket: *ticket,
                line: *line,
                gate: Some(*gate),
                seniority: ticket.seniority(&turns.holders),
            };
            let mut own: Vec<_> = sleepers.iter().map(turn).collect();
            own.sort_by_key(|turn| (turn.ticket.priority, turn.seniority));
            turns.heads_of(owner).turns = own.into();
        }
        turns
    }

    fn heads_of(&mut self, owner: &Owner) -> &mut Heads {
        let number = *self.numbers.entry(owner.clone()).or_insert(self.owners.len());
        self.owners.extend((number == self.owners.len()).then(|| Heads {
            owner: owner.clone(),
            turns: VecDeque::new(),
            standing: None,
        }));
        self.firsts = None;
        &mut self.owners[number]
    }

    /// Unless that run's turn is still to come.
    pub fn add(&mut self, owner: &Owner, ticket: Ticket, line: u64) {
        let new = Turn { ticket, line, gate: None, seniority: ticket.seniority(&self.holders) };
        let turns = &mut self.heads_of(owner).turns;
        if let Err(index) = turns.binary_search_by_key(&new.place((0, 0)), |turn| turn.place((0, 0))) {
            turns.insert(index, new);
        }
    }

    /// After the owner has been given something.
    pub fn reconsider(&mut self, owner: &Owner) {
        self.owners
            .iter_mut()
            .filter(|heads| heads.owner.project == owner.project)
            .for_each(|heads| heads.standing = None);
        self.firsts = None;
    }

    pub fn next(&mut self, accounts: &Accounts, now: Timestamp) -> Option<Turn> {
        if let [only] = &mut self.owners[..] {
            return only.turns.pop_front();
        }
        let first = |(number, heads): (usize, &mut Heads)| {
            let turn = heads.turns.front()?;
            Some(Reverse((
                turn.place(*heads.standing.get_or_insert_with(|| accounts.standing(&heads.owner, now))),
                number,
            )))
        };
        let firsts = self.firsts.get_or_insert_with(|| self.owners.iter_mut().enumerate().filter_map(first).collect());
        let Reverse((_, number)) = firsts.pop()?;
        let turn = self.owners[number].turns.pop_front();
        firsts.extend(first((number, &mut self.owners[number])));
        turn
    }
}
