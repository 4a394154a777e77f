//! This process's part in an MPI job: the requests under way, and the way out.
//!
//! A launcher ends the job when a rank is killed, but a rank that leaves in good order would have
//! the others wait for ever. So each rank counts the collectives that it shares with each other
//! one, and sends that count as it leaves. Whoever has started more than that fails.

use crate::api::{Handle, Mpi, THREAD_MULTIPLE, THREAD_SERIALIZED};
use crate::library::Flavor;
use crate::receive::{DATA_TAG, RequestStatus};
use parking_lot::{Condvar, Mutex};
use std::ffi::c_int;
use std::io::{Write, stderr};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use weir_ir::backend::Address;
use weir_ir::collective::Buffers;
use weir_ir::launcher::{Launcher, Protocol};
use weir_ir::{DType, Error, Result};

const FAREWELL_TAG: c_int = DATA_TAG + 1;

/// A wait polls without a pause for this long, and then leaves the core to others.
const SPIN: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(50);
/// How often requests are moved along while the program does something else.
const PROGRESS_PERIOD: Duration = Duration::from_micros(500);
const FAREWELL_PERIOD: Duration = Duration::from_millis(20);

/// Whoever would start another request waits if there are this many, or a few that are this large.
const MAX_REQUESTS: usize = 256;
const FEW_REQUESTS: usize = 8;
const MAX_BYTES: usize = 64 << 20;

pub struct Job {
    pub mpi: Mpi,
    /// A copy of `MPI_COMM_WORLD`, which the program may use too.
    pub world: Handle,
    pub rank: usize,
    pub size: usize,
    /// Whether weir started MPI, and so must end it.
    owns_mpi: bool,
    /// The thread support that MPI was started with.
    thread_level: c_int,
    process: u32,
    /// Of weir's threads, its holder alone calls MPI.
    state: Mutex<Traffic>,
    has_work: Condvar,
}

struct Traffic {
    /// In the order of their numbers.
    requests: Vec<Request>,
    started: u64,
    peers: Vec<Peer>,
    farewells_read_at: Instant,
    /// Once it is set, MPI is not called again, and the requests keep their buffers.
    failure: Option<Error>,
}

struct Request {
    number: u64,
    stage: RequestStatus,
    bytes: usize,
    _buffers: Buffers,
}

struct Peer {
    /// How many collectives this process has started that the peer has a part in.
    shared: u64,
    /// The receipt of the peer's own count, until it has come.
    farewell: Option<Handle>,
    last_count: Box<u64>,
}

static JOB: OnceLock<Result<Job>> = OnceLock::new();

impl Job {
    pub fn get(launcher: &Launcher) -> Result<&'static Job> {
        let join = || Job::join(Mpi::load(Flavor::speaking(Some(&launcher.protocol)))?, launcher);
        JOB.get_or_init(join).as_ref().map_err(Error::clone)
    }

    fn join(mpi: Mpi, launcher: &Launcher) -> Result<Job> {
        let (mut was_started, mut has_ended, mut thread_level) = (0, 0, 0);
        let (mut world, mut rank, mut size, mut peers) = (0, 0, 0, Vec::new());
        // SAFETY: MPI is started once, before any other use. Each count is in a box that is never
        // freed, and is not read until its request has completed. The handler takes no arguments.
        unsafe {
            mpi.MPI_Initialized(&mut was_started)?;
            mpi.MPI_Finalized(&mut has_ended)?;
            if has_ended != 0 {
                return Err(Error::Device("[distributed] The program has finalized MPI.".into()));
            } else if was_started == 0 {
                point_at_pmix_server(launcher)?;
                // The program may call MPI itself, while weir's thread moves requests along.
                mpi.MPI_Init_thread(null_mut(), null_mut(), THREAD_MULTIPLE, &mut 0)?;
            }
            mpi.MPI_Query_thread(&mut thread_level)?;
            check_thread(&mpi, thread_level)?;
            mpi.MPI_Comm_dup(mpi.world()?, &mut world)?;
            mpi.return_errors(world)?;
            mpi.MPI_Comm_rank(world, &mut rank)?;
            mpi.MPI_Comm_size(world, &mut size)?;
            // An MPI that does not understand the launcher makes each process a job of its own.
            if size == 1 && (launcher.rank > 0 || launcher.size.is_some_and(|size| size > 1)) {
                return Err(cannot_join(launcher));
            }
            for peer in 0..size {
                let (mut last_count, mut request) = (Box::new(0), 0);
                let (to, kind) = (&raw mut *last_count as Address, mpi.data_type(DType::U64)?);
                mpi.MPI_Irecv(to, 1, kind, peer, FAREWELL_TAG, world, &mut request)?;
                peers.push(Peer { shared: 0, farewell: Some(request), last_count });
            }
            mpi.before_finalize(leave_at_finalize)?;
            libc::atexit(leave_at_exit);
        }
        // At a lower level the thread could meet the program's own calls. Those, and weir's waits,
        // then move the requests along.
        if thread_level == THREAD_MULTIPLE {
            let helper = std::thread::Builder::new().name("weir-mpi".into());
            let spawned = helper.spawn(|| JOB.wait().iter().for_each(Job::keep_moving));
            spawned.map_err(|cause| Error::Device(format!("[distributed] No thread: {cause}.")))?;
        }
        let (requests, farewells_read_at) = (Vec::new(), Instant::now());
        let state = Traffic { requests, started: 0, peers, farewells_read_at, failure: None };
        Ok(Job {
            mpi,
            world,
            rank: rank as usize,
            size: size as usize,
            owns_mpi: was_started == 0,
            thread_level,
            process: std::process::id(),
            state: Mutex::new(state),
            has_work: Condvar::new(),
        })
    }

    /// Runs `action` as the only user of MPI. Its failure is the job's.
    fn with_state<T>(&self, action: impl FnOnce(&mut Traffic) -> Result<T>) -> Result<T> {
        if std::process::id() != self.process {
            let message = "[distributed] A forked child is not a member of its parent's group.";
            return Err(Error::Device(message.into()));
        }
        let state = &mut *self.state.lock();
        state.failure.clone().map_or(Ok(()), Err)?;
        check_thread(&self.mpi, self.thread_level)?;
        action(state).inspect_err(|error| state.failure = Some(error.clone()))
    }

    /// Ends all use of MPI, and so the job.
    pub fn abandon(&self, cause: &Error) {
        self.state.lock().failure.get_or_insert_with(|| cause.clone());
    }

    /// Makes a call that starts no request.
    pub fn call(&self, call: impl FnOnce() -> Result<()>) -> Result<()> {
        self.with_state(|_| call())
    }

    /// Makes a call that starts a request with these ranks of the world. Returns its number.
    pub fn start(
        &self,
        peers: &[usize],
        (buffers, bytes): (Buffers, usize),
        call: impl FnOnce() -> Result<RequestStatus>,
    ) -> Result<u64> {
        self.with_state(|state| {
            let stage = call()?;
            let others = peers.iter().filter(|&&peer| peer != self.rank);
            others.for_each(|&peer| state.peers[peer].shared += 1);
            state.started += 1;
            state.requests.push(Request { number: state.started, stage, bytes, _buffers: buffers });
            self.has_work.notify_one();
            Ok(state.started)
        })
    }

    pub fn wait_for(&self, number: u64, timeout: Duration) -> Result<bool> {
        let is_done =
            |state: &Traffic| state.requests.iter().all(|request| request.number != number);
        // What arrived before the job failed is sound.
        self.wait(timeout, is_done).or_else(|error| {
            let arrived = std::process::id() == self.process && is_done(&self.state.lock());
            if arrived { Ok(true) } else { Err(error) }
        })
    }

    pub fn wait_for_room(&self, timeout: Duration) -> Result<bool> {
        self.wait(timeout, |Traffic { requests, .. }| {
            let bytes: usize = requests.iter().map(|request| request.bytes).sum();
            requests.len() < if bytes < MAX_BYTES { MAX_REQUESTS } else { FEW_REQUESTS }
        })
    }

    fn wait(&self, timeout: Duration, is_done: impl Fn(&Traffic) -> bool) -> Result<bool> {
        let start = Instant::now();
        let check = |state: &mut Traffic| self.poll(state).map(|()| is_done(state));
        while !self.with_state(check)? {
            match start.elapsed() {
                waited if waited >= timeout => return Ok(false),
                waited if waited < SPIN => std::thread::yield_now(),
                _ => std::thread::sleep(NAP),
            }
        }
        Ok(true)
    }

    fn poll(&self, state: &mut Traffic) -> Result<()> {
        // A peer's messages go to the receives in order, so only the first may look for one.
        let (mut index, mut silent) = (0, Vec::new());
        while let Some(Request { stage, .. }) = state.requests.get_mut(index) {
            if let RequestStatus::Unmatched(receive) = stage
                && !silent.contains(&receive.source)
            {
                // SAFETY: the request keeps the target, and now the stage too.
                match unsafe { receive.post(&self.mpi)? } {
                    Some(posted) => *stage = posted,
                    None => silent.push(receive.source),
                }
            }
            if let RequestStatus::Posted { handle, .. } = stage
                && self.mpi.test(handle)?
            {
                state.requests.remove(index);
            } else {
                index += 1;
            }
        }
        if state.farewells_read_at.elapsed() < FAREWELL_PERIOD {
            return Ok(());
        }
        state.farewells_read_at = Instant::now();
        for (rank, peer) in state.peers.iter_mut().enumerate() {
            if let Some(request) = &mut peer.farewell
                && self.mpi.test(request)?
            {
                peer.farewell = None;
            }
            if peer.farewell.is_none() && peer.shared > *peer.last_count {
                return Err(Error::Device(format!(
                    "[distributed] Rank {rank} has exited, and rank {} still waits for it.",
                    self.rank
                )));
            }
        }
        Ok(())
    }

    /// MPI moves a request along only while it is being called.
    fn keep_moving(&self) {
        while self.with_state(|state| self.poll(state)).is_ok() {
            self.has_work.wait_while(&mut self.state.lock(), |state| state.requests.is_empty());
            std::thread::sleep(PROGRESS_PERIOD);
        }
    }

    /// Says farewell, and waits for the others to do so. No call of weir's follows it.
    fn leave(&self) -> Result<()> {
        let mut sends = Vec::new();
        self.with_state(|state| {
            let kind = self.mpi.data_type(DType::U64)?;
            (0..).zip(&state.peers).try_for_each(|(rank, peer)| {
                let (from, mut send) = (Box::into_raw(Box::new(peer.shared)) as Address, 0);
                // SAFETY: the count is never freed.
                unsafe {
                    self.mpi.MPI_Isend(from, 1, kind, rank, FAREWELL_TAG, self.world, &mut send)?
                };
                sends.push(send);
                Ok(())
            })
        })?;
        let is_alone = |state: &Traffic| {
            state.requests.is_empty() && state.peers.iter().all(|peer| peer.farewell.is_none())
        };
        while !self.wait(Duration::ZERO, is_alone)? {
            std::thread::sleep(PROGRESS_PERIOD);
        }
        self.with_state(|state| {
            for send in &mut sends {
                while !self.mpi.test(send)? {}
            }
            state.failure = Some(has_left());
            Ok(())
        })
    }
}

/// Below `MPI_THREAD_SERIALIZED`, only the thread that started MPI may call it.
fn check_thread(mpi: &Mpi, level: c_int) -> Result<()> {
    let mut may_call = c_int::from(level >= THREAD_SERIALIZED);
    if may_call == 0 {
        // SAFETY: any thread may ask this while MPI is running.
        unsafe { mpi.MPI_Is_thread_main(&mut may_call)? };
    }
    if may_call == 0 {
        return Err(Error::Device(
            "[distributed] The program started MPI for one thread, and this is another. Start it \
             with MPI_THREAD_MULTIPLE."
                .into(),
        ));
    }
    Ok(())
}

/// Open MPI 4 ignores a PMIx server unless it knows the launcher, or is told not to guess.
fn point_at_pmix_server(launcher: &Launcher) -> Result<()> {
    let has = |start: &str| {
        std::env::vars_os().any(|(name, _)| name.as_encoded_bytes().starts_with(start.as_bytes()))
    };
    if launcher.protocol != Protocol::Pmix {
        return Ok(());
    } else if !has("PMIX_SERVER_URI") {
        return Err(cannot_join(launcher));
    } else if !has("OMPI_MCA_orte_local_daemon_uri") && !has("OMPI_MCA_schizo") {
        // SAFETY: this is no less safe than `MPI_Init`, which follows and sets variables itself.
        unsafe { std::env::set_var("OMPI_MCA_schizo", "^orte") };
    }
    Ok(())
}

fn cannot_join(launcher: &Launcher) -> Error {
    Error::Device(format!(
        "[distributed] This process is rank {} under {}, but MPI cannot reach the other ranks. \
         Start the job with the mpirun that belongs to the MPI library, or with `srun --mpi=pmix` \
         for Open MPI or `srun --mpi=pmi2` for MPICH. LD_LIBRARY_PATH chooses the library.",
        launcher.rank, launcher.name
    ))
}

fn has_left() -> Error {
    Error::Device("[distributed] This process has left its group.".into())
}

/// After a failure MPI is not finalized, which the launcher takes as a reason to end the job.
extern "C" fn leave_at_exit() {
    if let Some(Ok(job)) = JOB.get()
        && job.leave().is_ok()
        && job.owns_mpi
    {
        // SAFETY: nothing is under way, and MPI is running, or `leave` would have failed.
        let _ = unsafe { job.mpi.MPI_Finalize() };
    }
}

/// The program, or mpi4py for it, may finalize MPI before the process exits.
extern "C" fn leave_at_finalize(_: Handle, _: c_int, _: usize, _: usize) -> c_int {
    if let Some(Ok(job)) = JOB.get()
        && std::process::id() == job.process
        && let Err(error) = job.leave()
        && error != has_left()
    {
        // To go on would be to wait for ranks that wait for this one.
        _ = writeln!(stderr(), "{error}");
        // SAFETY: MPI still runs during this callback.
        let _ = unsafe { job.mpi.MPI_Abort(job.world, 1) };
    }
    0
}
