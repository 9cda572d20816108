//! Proving a peer link with real data: on some machines a link reports success and delivers nothing.

use std::hash::{BuildHasher, RandomState};

use super::execute::Lane;
use super::work::{End, Work};
use super::{Engine, PeerSide};
use crate::Result;
use crate::shape::MemorySpace;
use crate::stream::{Cause, Stream, StreamId, Ticket};

const PROBE_WORDS: u64 = 2048;

impl Engine {
    /// Whether direct copies to `peer` work. The first call for a pair finds out, and blocks for that.
    pub(super) fn is_linked_to(&self, peer: &Engine) -> bool {
        if let Some(&known) = self.links.lock().get(&peer.hardware.key) {
            return known;
        }
        let connected =
            self.hardware.observe_own(self.hardware.driver.connect_peer(&*peer.hardware.driver));
        match connected.and_then(|connected| Ok(connected && self.probe(peer)?)) {
            Ok(works) => *self.links.lock().entry(peer.hardware.key).or_insert(works),
            // This may pass, as a lack of memory does, so the next copy tries again.
            Err(error) => {
                tracing::warn!(from = self.id(), to = peer.id(), %error, "cannot prove the peer link");
                false
            }
        }
    }

    fn probe(&self, peer: &Engine) -> Result<bool> {
        let len = PROBE_WORDS * 8;
        let memory = |engine: &Engine| engine.allocate(engine.pool(MemorySpace::DEVICE)?, len);
        let (src, dst) = (memory(self)?, memory(peer)?);
        let (src, dst) = (End::Memory(self, &src, 0), End::Memory(peer, &dst, 0));
        // Fresh data, so that nothing left in the destination can pass for it.
        let random = RandomState::new();
        let sent: Vec<u64> = (0..PROBE_WORDS).map(|index| random.hash_one(index)).collect();
        let mut received = vec![0_u64; sent.len()];
        // Streams of its own, so that no hold or long kernel delays the answer.
        let [here, there] =
            [self, peer].map(|engine| (engine, Stream::new(&engine.hardware, StreamId::peer(0))));
        let copier = if self.options.peer_side == PeerSide::Source { &here } else { &there };
        for (from, to, (engine, stream)) in [
            (End::Host(sent.as_ptr().cast_mut().cast()), src, &here),
            (src, dst, copier),
            (dst, End::Host(received.as_mut_ptr().cast()), &there),
        ] {
            let mut work = Work::default();
            work.peers = Some([self.clone(), peer.clone()]);
            work.copy(from, to, len);
            let ticket = Ticket::new(Cause::Transfer);
            let (event, lane) = (ticket.event(), Lane { engine, stream, ticket: &ticket });
            // SAFETY: the memory is ours alone, and each step is waited for before anything is dropped.
            ticket.report(unsafe { work.execute(&lane, &lane, &[]) }.map(drop));
            drop(ticket);
            event.wait()?;
        }
        if sent != received {
            tracing::warn!(
                from = self.id(),
                to = peer.id(),
                "the peer link corrupts data; copies go through the host"
            );
        }
        Ok(sent == received)
    }
}
